// Package fallback helps packages rpc and rdmanet to use a second stack beside RDMA: the embedded
// provider for rpc, and plain TCP for rdmanet. It races the dials (race.go), listens on both stacks
// (listen.go), and explains a dial that failed because only one host has a device (hosts.go).
//
// Like those two packages, it uses only the public API.
package fallback
