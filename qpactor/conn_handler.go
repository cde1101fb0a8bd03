package qpactor

import (
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Handler is a connection's callbacks. Any of them may be nil. The callbacks of one connection run
// one at a time, and those of different connections can run at the same time.
type Handler struct {
	// OnRequest decides on a request to connect, by calling its Accept or Reject before it returns.
	// If OnRequest calls neither, the request is rejected. If OnRequest is nil, all requests are
	// accepted.
	OnRequest func(r *Request)
	// OnOpen comes before every other callback, except for OnRequest.
	OnOpen func(c *Conn)
	// OnMessage gets each message, in order. The message's bytes are lent until it returns.
	OnMessage func(c *Conn, m Message)
	// OnLargeMessage chooses the buffer that a managed message of several frames arrives in. It
	// gets the message's size, and the bytes of its first frame, which are lent until it returns.
	// If it returns the zero Buffer, or is nil, the message goes to pooled memory.
	//
	// OnMessage later gets the message in the first size bytes of that buffer. The buffer stays
	// yours, but leave it alone until then, or until OnClose.
	//
	// It runs in line with messages, and the peer waits for it to return. The peer does not wait
	// while the handler is held back by replies that the peer is not taking (see [Conn.Send]),
	// since that could deadlock. The message then arrives in pooled memory, and is copied into the
	// buffer afterwards.
	OnLargeMessage func(c *Conn, size int, first []byte) Buffer
	// OnWriteImmediate says that the peer's WriteImmediate has landed. It runs in line with
	// messages.
	OnWriteImmediate func(c *Conn, w WriteNotice)
	// OnWritable follows an ErrWouldBlock, once the send queue has drained to half of
	// Config.HighWater.
	OnWritable func(c *Conn)
	// OnEOF follows the last message of a peer that has called CloseWrite. The connection can still
	// send. If OnEOF is nil, the connection closes gracefully instead. OnEOF is not called after
	// this side's Close.
	OnEOF func(c *Conn)
	// OnClose is the last callback. It comes exactly once for every connection that was dialled or
	// accepted, even for one that never opened. After a graceful close err is nil. Otherwise it is
	// an [*Error] with the first real cause.
	OnClose func(c *Conn, err error)

	// OnCMEvent observes the connection's CM events. Events from before the connection opened are
	// shown after OnOpen.
	OnCMEvent func(c *Conn, e cmevents.Event)
	// OnCompletion observes the connection's work completions. Not every send asks for one.
	OnCompletion func(c *Conn, wc verbs.Completion)
	// OnAsyncEvent observes the asynchronous events of the connection's QP.
	OnAsyncEvent func(c *Conn, e verbs.AsyncEvent)
}

// WriteNotice tells of a peer's WRITE with immediate data. It does not say where the bytes went.
type WriteNotice struct {
	// Immediate is the writer's immediate data.
	Immediate uint32
	// Length is the number of bytes written.
	Length int
}
