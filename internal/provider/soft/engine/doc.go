// Package engine decides which goroutine serves the embedded provider's sockets and shared rings,
// and when.
//
// Start with engine.go. An [Engine] is an epoll set of QPs' sockets, which is served by whoever
// asks for completions (serve.go). watch.go puts a socket in it. rings.go polls the rings that are
// busy, and pace.go says how often the sockets are looked at meanwhile.
//
// The [Pump] is the one background goroutine: it serves the connection manager's sockets, and the
// engines that nobody is driving. A [Host] keeps the pump alive while it has users, and an [Alarm]
// is a timer under its owner's lock.
package engine
