// Package ud is the embedded provider's UD transport. It carries a QP's datagrams over UDP, to
// single peers and to multicast groups, in the format of package datagram.
//
// Start with qp.go, where posts enter. transmit.go turns requests into packets and receive.go turns
// packets into completions, while socket.go has the sockets that move them. multicast.go attaches
// QPs to groups, and service.go has what all of a device's UD QPs share.
//
// The QP's Mutex guards all of its state, and that of its sockets.
package ud
