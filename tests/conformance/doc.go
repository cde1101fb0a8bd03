// Package conformance holds the tests that every provider must pass, written
// once against packages verbs and cmevents. Plain go test runs them on the soft
// provider, and scripts/test-kernel on Soft-RoCE and siw.
package conformance
