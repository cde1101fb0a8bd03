// Package rdmaloop is a framework for RDMA clients and servers. It runs on Linux's RDMA stack or,
// on a machine with no RDMA device, on its own iWARP over TCP.
//
// This package holds no code. Choose one of the others by the job:
//
//   - For requests and replies, start with [github.com/rdmaloop/rdmaloop/rpc]. It has
//     deadlines, cancellation and redialling.
//   - To run net/http, TLS, gRPC or other code that expects a net.Conn, use
//     [github.com/rdmaloop/rdmaloop/rdmanet].
//   - For a protocol of your own, READ and WRITE, datagrams, or a peer that is written in C, use
//     [github.com/rdmaloop/rdmaloop/qpactor].
//   - For multicast, use [github.com/rdmaloop/rdmaloop/mcast].
//   - To drive queue pairs and the connection manager yourself, use
//     [github.com/rdmaloop/rdmaloop/verbs] and [github.com/rdmaloop/rdmaloop/cmevents].
//
// The first four run on an event loop from [github.com/rdmaloop/rdmaloop/loop]. To test your
// handlers against broken connections and removed devices, use
// [github.com/rdmaloop/rdmaloop/rdmatest].
//
// The repository's README has a whole echo server, and docs/tutorial.md builds a small service.
package rdmaloop
