// Package mcast publishes to and receives from RDMA multicast groups. An
// [Endpoint] is one UD QP and its actor, with the promises of package qpactor.
// It can be in many groups, and a group can have many endpoints, on one host too.
//
//	e, err := mcast.Open(l, mcast.Config{}, mcast.Handler{
//		OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) { fmt.Printf("%s: %q\n", d.Group, d.Data) },
//	})
//	...
//	g, err := e.Join(ctx, "239.1.2.3", mcast.JoinConfig{})
//	...
//	err = g.Publish([]byte("hello"))
//
// Datagrams hold at most [Endpoint.MTU] bytes, and may be lost or reordered.
// Any goroutine may call any method at any time, also after the endpoint has ended.
package mcast
