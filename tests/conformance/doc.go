// Package conformance holds the tests that every provider must pass, written
// once against packages verbs and cmevents. Plain go test runs them on the soft
// provider, over TCP and then over shared memory, and scripts/test-kernel on Soft-RoCE and siw.
package conformance
