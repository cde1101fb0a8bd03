// Package environment tests what a program meets on a machine that is not ready
// for RDMA: each case works, or fails at once with its own cause and the remedy.
package environment
