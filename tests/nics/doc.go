// Package nics tests the real cgo provider against imitations of NICs.
//
// The library in internal/testenv/imitation stands in for libibverbs and librdmacm. It is written
// from the drivers' source, so a pass shows that rdmaloop allows for what that source does. It
// shows nothing about hardware.
//
// Each test runs again in a child process, which has that library, an ordinary user's 8 MiB of
// locked memory, and a network and a /sys/class of its own. This needs root, a C compiler and
// rdma-core's headers. Start at child_test.go.
package nics
