// Package rdmatest helps you test your own handlers. [Pair] gives a connected pair in one call, and
// [Break] fails a connection. A [Fabric] can also lose its device, drop datagrams, and reorder
// events as real hardware may.
//
// On a machine with no RDMA device it runs on the embedded provider, over loopback. Its faults are
// simulated inside the process, so they need no root and never disturb a real device or another
// Fabric. Any goroutine may use a Fabric, or call Break.
package rdmatest
