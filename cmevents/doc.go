// Package cmevents is the RDMA connection manager, with typed events: it
// connects queue pairs by IP address and joins them to multicast groups.
//
// Start with [NewChannel] and [Channel.NewID]. An [ID] is like a socket. Its calls start a step,
// and the result arrives as an [Event] on its [Channel]:
//
//	client                              server
//	                                    Bind, Listen
//	ResolveAddr   EventAddrResolved
//	ResolveRoute  EventRouteResolved
//	NewQP, Connect                      EventConnectRequest, with a new ID
//	                                    NewQP, Accept (or Reject)
//	EventEstablished                    EventEstablished
//	Disconnect                          EventDisconnected
//	EventDisconnected                   Disconnect
//
// Events are copied and acknowledged for you. A failure comes in [Event.Err],
// and matches [ErrNoListener], [ErrRejected], [ErrUnreachable] and the other
// errors here in the same way on InfiniBand, RoCE and iWARP.
//
// Any goroutine may call any method at any time. A closed object fails with [net.ErrClosed], and
// closing it again does nothing. Close the QP, then the ID, then the Channel. In any other order,
// Close fails with [syscall.EBUSY] and changes nothing.
//
// A "datagram id" is an id in [SpaceUDP] or [SpaceIPoIB], whose QP is UD. An "RC id" is an id in
// [SpaceTCP].
//
// [Channel.Next] and an ID's accessors never block, but other calls can. On the kernel's iWARP,
// Connect, Disconnect and Close may wait for the peer.
package cmevents
