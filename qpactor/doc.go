// Package qpactor gives each queue pair an actor, which runs your callbacks for it. It reposts
// receives, pools buffers and acknowledges events for you.
//
// [Listen] and [Dial] make a reliable connection, a [Conn]. [OpenEndpoint], [DialEndpoint] and
// [ListenEndpoints] make a datagram [Endpoint]. For requests and replies, package rpc is built on
// qpactor, and is the easier start.
//
// A connection is managed unless Config.Raw is set. A managed connection speaks rdmaloop's own
// protocol, in which each SEND is a frame and needs a credit, which is the receiver's permission to
// send it. A raw connection adds nothing to your messages.
//
// Every actor belongs to a [loop.Loop], which polls the device. Quick callbacks run on the
// goroutine that polls, and slow ones on the loop's other goroutines, the workers. An inline loop
// (loop.Config.Inline) has no workers. On any loop, a func that runs "in line with" an actor's
// callbacks runs between two of them, and never beside one.
//
// Every actor keeps these promises:
//
//   - Its callbacks, its timers and the funcs given to its Do never overlap, so its state needs no
//     lock.
//   - OnOpen comes first. OnClose comes last, once, and with the first real cause.
//   - A panic ends only that actor. A slow handler or peer slows only its own actor, as long as a
//     worker is free.
//   - Every queue has a cap. At the cap a sender gets [ErrWouldBlock], or waits under a context.
//   - Every operation that is accepted gets exactly one result.
//   - Results, dials and keepalives need no worker. So a callback may wait for them, unless the
//     loop is inline.
//
// Unless its comment says otherwise, any goroutine may call any method at any time, even after the
// actor has ended.
package qpactor
