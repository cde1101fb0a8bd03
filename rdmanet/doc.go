// Package rdmanet provides a [net.Listener] and a [net.Conn] over RDMA, so that net/http,
// crypto/tls, gRPC and other stream code run on it unchanged.
//
//	ln, err := rdmanet.Listen("tcp", ":8080")
//	transport := &http.Transport{DialContext: rdmanet.DialContext}
//
// Both ends must use rdmaloop, unless a [Fallback] lets them use plain TCP. A stream is the
// messages of a managed [qpactor.Conn], joined end to end.
//
// The package's functions run on one loop, called the shared loop, which exists only while a
// listener or a connection uses it. [ListenConfig] and [Dialer] take a loop of your own.
//
// Any goroutine may call any method. Streams need no worker of their loop, so any number of that
// loop's callbacks may wait for them. The exception is a callback of an Inline loop, which this
// package calls an inline callback: there a method fails instead of waiting. Every error but
// [io.EOF] is a [*net.OpError], and matches the errors of packages qpactor and cmevents.
//
// In the source, start with conn.go, which has Read, and receiver.go, which feeds it.
package rdmanet
