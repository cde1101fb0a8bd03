// Package shm gives the two ends of a connection on one host a pair of byte rings in shared memory.
// It knows nothing of frames, and trusts nothing that the peer writes or sends.
//
// Start with rings.go, which moves the bytes. A [Doorbell] wakes an end that has said that it
// sleeps. segment.go makes and checks the memory, and mailbox.go takes its descriptor from one
// process to the other.
package shm
