// Package soft is the embedded provider: an RDMA stack in pure Go that needs no
// device, privilege or cgo. RC is iWARP over TCP; UD and multicast travel over UDP.
package soft
