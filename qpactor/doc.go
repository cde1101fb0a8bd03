// Package qpactor gives each queue pair an actor: a reliable connection
// ([Conn]) from [Listen] or [Dial], or a datagram endpoint. Your code is a set
// of callbacks; receives are reposted, buffers pooled and events acknowledged for you.
//
// Every actor keeps these promises:
//
//   - Serial. Its callbacks, its timers and the funcs given to its Do never
//     overlap, so its state needs no lock.
//   - Bracketed. OnOpen comes first, and OnClose last, once, with the first real cause.
//   - Isolated. A panic ends only that actor. A slow handler or peer slows only
//     its own, while a worker is free.
//   - Bounded. Every queue has a cap, at which a sender gets [ErrWouldBlock] or waits under a context.
//   - Answered. Every accepted operation gets exactly one result.
//   - Live. Results, dials and keepalives need no worker, so a callback may wait
//     for them, unless the loop is inline.
//
// Unless its comment says otherwise, any goroutine may call any method at any
// time, also after the actor has ended.
package qpactor
