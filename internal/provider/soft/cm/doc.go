// Package cm is the embedded provider's connection manager. It does what librdmacm does: it binds
// and resolves addresses, listens, connects and joins groups, and reports each outcome as an event.
// It carries no messages. Once a handshake is over, it hands the socket to package rc.
//
// Start with id.go, which has an id's states. Then follow the call that you care about:
//
//   - address.go binds and resolves, qp.go makes an id's QP, and channel.go delivers events.
//   - attempt.go has Connect, Accept and Reject, and listener.go has Listen, for RC and UD alike.
//   - An RC client runs dial.go, and an RC server runs listener_tcp.go, halfopen.go and accept.go.
//     Both use handshake.go. share.go lets a listener share its port with plain TCP.
//   - disconnect.go ends a connection, and linger.go delivers its last bytes.
//   - A UD id's connect is a lookup, in lookup.go and lookup_server.go. multicast.go joins groups.
//
// The pump (package engine) is the provider's background goroutine. It watches this package's
// sockets, and calls their handlers.
//
// One lock, the Manager's, guards every id and listener, and nothing blocks under it. All functions
// need it, except for those that take it themselves and those that say otherwise.
package cm
