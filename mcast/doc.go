// Package mcast publishes to RDMA multicast groups, and receives from them. An [Endpoint] is one UD
// QP. Its callbacks run one at a time, and follow the rules of package qpactor. An endpoint can be
// in many groups, and a group can have many endpoints, even on one host.
//
//	e, err := mcast.Open(l, mcast.Config{}, mcast.Handler{
//		OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) {
//			fmt.Printf("%s: %q\n", d.Group, d.Data)
//		},
//	})
//	...
//	g, err := e.Join(ctx, "239.1.2.3", mcast.JoinConfig{})
//	...
//	err = g.Publish([]byte("hello"))
//
// Datagrams hold at most [Endpoint.MTU] bytes, and may be lost or reordered.
// Any goroutine may call any method at any time, even after the endpoint has ended.
package mcast
