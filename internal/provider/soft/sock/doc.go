// Package sock has the embedded provider's system calls on sockets, and its view of the host's
// addresses. It works on bare descriptors, and knows nothing of queues or frames.
//
// socket.go makes and configures sockets, io.go and messages.go move bytes through them, and
// addr.go and local.go deal with addresses.
package sock
