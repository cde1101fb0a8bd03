// Package model tests the actor promises under injected faults: with random
// sequences of operations, and with one directed test for each kind of fault.
// On the embedded provider they all run over TCP, and then over shared memory.
//
// The random test is seeded and short by default. To search further:
//
//	go test ./tests/model -run TestModel -rapid.seed 0 -rapid.checks 5000
package model
