// Package faults tests the public API against real faults: peer processes that
// are stopped or killed, links that go silent or lose packets, devices that are
// deleted, and low locked-memory limits.
//
// Plain go test runs the cases that the soft provider can show, and
// scripts/test-kernel those of one kernel guest. The cases that need two guests
// run from tests/interop/link-faults.sh.
package faults
