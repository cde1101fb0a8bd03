// Package nics tests the real cgo provider against imitations of NICs.
//
// The fixture is one C library that stands in for libibverbs and librdmacm. It is
// written from the drivers' source, so a pass says that rdmaloop allows for what
// that source does, and nothing about hardware.
//
// Each test runs again in a child process, which has the library, an ordinary
// user's 8 MiB of locked memory, and a network and a /sys/class of its own.
// That needs root, a C compiler and rdma-core's headers.
package nics
