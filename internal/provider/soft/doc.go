// Package soft is the embedded provider: an RDMA stack in pure Go that needs no device, privilege
// or cgo. RC is iWARP over TCP, and UD and multicast travel over UDP. A peer is called soft if it
// runs this provider too, and foreign if it runs another iWARP stack, such as a NIC's or Linux's
// software driver, siw.
//
// This package is only the device. It puts the parts together, and hands each post to its queue.
// The work is done in the packages below it, each of which imports only those later in this list:
//
//   - cm is the connection manager: ids, listeners, handshakes and their events.
//   - rc is the RC stream, and ud is datagrams and multicast. Neither imports the other.
//   - base has what those two share: PDs, CQs, SRQs, and a QP's queues and states.
//   - engine decides which goroutine serves the sockets, and when.
//   - memory checks keys, and copies to and from registered memory.
//   - sock makes the system calls, and iwarp and datagram are the wire formats.
package soft
