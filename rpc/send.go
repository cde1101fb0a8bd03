package rpc

import (
	"context"
	"errors"
	"sync"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// A body up to this size is cheaper to copy behind its head than to gather.
const smallBody = 512

var scratch = sync.Pool{New: func() any { return new([]byte) }}

// sender puts a frame, and any parts after its body, on a connection as one message.
type sender struct {
	conn *qpactor.Conn
	// wait, if set, is the context under which to wait for room.
	wait context.Context
}

// send has copied the frame when it returns. After an error nothing was sent, and the parts are still the caller's.
func (s sender) send(f *frame, parts []qpactor.Buffer) error {
	err := s.sendWhole(f, parts)
	// A failure is the answer of last resort, so its words give way to the connection's limit.
	for f.kind == kindFailure && len(f.body) > 0 && errors.Is(err, qpactor.ErrTooLarge) {
		f.body = f.body[:len(f.body)/2]
		err = s.sendWhole(f, parts)
	}
	return err
}

func (s sender) sendWhole(f *frame, parts []qpactor.Buffer) error {
	head := scratch.Get().(*[]byte)
	defer scratch.Put(head)
	*head = f.appendHead((*head)[:0])
	if len(f.body) <= smallBody && len(parts) == 0 {
		if *head = append(*head, f.body...); s.wait == nil {
			return s.conn.Send(*head)
		}
		return s.conn.SendContext(s.wait, *head)
	}
	var few [4]qpactor.Buffer
	all := append(append(few[:0], qpactor.Bytes(*head), qpactor.Bytes(f.body)), parts...)
	if s.wait == nil {
		return s.conn.SendParts(all...)
	}
	return s.conn.SendPartsContext(s.wait, all...)
}

func lengthOf(parts []qpactor.Buffer) (n int) {
	for _, part := range parts {
		n += part.Len()
	}
	return n
}

// endLike ends a session's other connection in the way that one has ended.
func endLike(q *qpactor.Conn, cause error) {
	if cause != nil {
		q.Abort(cause)
	} else {
		_ = q.Close() // It only begins the close, and cannot fail.
	}
}

// budget is a limit on the bytes of bulk requests. One always fits, so that none is too large for it.
type budget struct{ used, limit int }

func (b *budget) take(size int) bool {
	if size > 0 && b.used > 0 && size > b.limit-b.used {
		return false
	}
	b.used += size
	return true
}

// weightOf is what a request's message counts against a budget. Small ones are bounded by their number.
func weightOf(size int) int {
	if size <= bulkSize {
		return 0
	}
	return size
}
