// Package rdmanet gives a [net.Listener] and a [net.Conn] over RDMA, so that
// net/http, crypto/tls, gRPC and other stream code run on it unchanged.
//
//	ln, err := rdmanet.Listen("tcp", ":8080")
//	transport := &http.Transport{DialContext: rdmanet.DialContext}
//
// Both ends must use rdmaloop, unless a [Fallback] lets them use plain TCP. A
// stream is the messages of a managed [qpactor.Conn], joined end to end.
//
// The functions share one loop, which exists only while a listener or a
// connection uses it. [ListenConfig] and [Dialer] take a loop of your own.
//
// Any goroutine may call any method. Streams need no worker of their loop, so any
// number of its callbacks may wait for them. Errors other than [io.EOF] are
// [*net.OpError], and match the errors of packages qpactor and cmevents.
package rdmanet
