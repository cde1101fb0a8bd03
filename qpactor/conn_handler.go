package qpactor

import (
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// WriteNotice tells of a peer's WRITE with immediate data. It does not say where the bytes went.
type WriteNotice struct {
	Immediate uint32
	// Length is the number of bytes written.
	Length int
}

// Handler is a connection's callbacks. Any may be nil. Those of one connection
// run one at a time; those of different connections run at once.
type Handler struct {
	// OnRequest decides on a connect request, by calling its Accept or Reject
	// before it returns; otherwise the request is rejected. If nil, all are accepted.
	OnRequest func(r *Request)
	// OnOpen comes before every callback but OnRequest.
	OnOpen func(c *Conn)
	// OnMessage gets each message, in order. Its bytes are lent until it returns.
	OnMessage func(c *Conn, m Message)
	// OnLargeMessage says where a managed message of several frames goes, from its size and the
	// bytes of its first frame, which are lent until it returns. It runs in line with messages, and
	// the peer waits for it, unless replies that do not move hold it back. OnMessage then gets Data that lies in the first
	// size bytes of the buffer. The buffer stays the caller's, who must leave it alone until then, or until
	// OnClose. With the zero Buffer the message goes to pooled memory, as it does if this is nil.
	OnLargeMessage func(c *Conn, size int, first []byte) Buffer
	// OnWriteImmediate says, in line with messages, that the peer's WriteImmediate has landed.
	OnWriteImmediate func(c *Conn, w WriteNotice)
	// OnWritable follows an ErrWouldBlock, once the send queue has drained to half of Config.HighWater.
	OnWritable func(c *Conn)
	// OnEOF follows the last message of a peer that called CloseWrite; the
	// connection can still send. If nil, the connection closes gracefully instead.
	// It does not come once this side has begun to close.
	OnEOF func(c *Conn)
	// OnClose is the last callback, and comes exactly once for every connection
	// that was dialled or accepted, even one that never opened. err is nil
	// after a graceful close, and otherwise an [*Error] with the first real cause.
	OnClose func(c *Conn, err error)

	// OnCMEvent shows the connection's CM events; those from before it opened follow OnOpen.
	OnCMEvent func(c *Conn, e cmevents.Event)
	// OnCompletion shows its work completions. Not every send asks for one.
	OnCompletion func(c *Conn, wc verbs.Completion)
	// OnAsyncEvent shows its QP's asynchronous events.
	OnAsyncEvent func(c *Conn, e verbs.AsyncEvent)
}
