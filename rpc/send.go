package rpc

import (
	"context"
	"errors"
	"sync"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// smallBodySize is the largest body that is cheaper to copy behind the encoded head than to send as
// a part of its own. wire.go says what a frame and its head are.
const smallBodySize = 512

// headPool has buffers in which to encode the head of a frame.
var headPool = sync.Pool{New: func() any { return new([]byte) }}

// sender sends frames on a connection.
type sender struct {
	conn *qpactor.Conn
	// wait is the context under which to wait for room in the send queue. If it is nil, a full
	// queue gives qpactor.ErrWouldBlock.
	wait context.Context
}

// waitingSender returns a sender that waits for room for as long as the connection lasts.
func waitingSender(conn *qpactor.Conn) sender { return sender{conn: conn, wait: context.Background()} }

// signal sends a frame that is only a header. It never waits: if the send queue is full, a
// goroutine waits in its place. The send fails only if the connection has ended, which both sides
// learn anyway.
func signal(conn *qpactor.Conn, what kind, id uint32) {
	err := sender{conn: conn}.send(&frame{kind: what, id: id})
	if errors.Is(err, qpactor.ErrWouldBlock) {
		go func() { _ = waitingSender(conn).send(&frame{kind: what, id: id}) }()
	}
}

// send sends a frame, followed by any parts, as one message. It has copied the frame when it
// returns. After an error nothing was sent, and the parts are still the caller's.
func (s sender) send(f *frame, parts ...qpactor.Buffer) error {
	err := s.sendUncut(f, parts)
	// A failure is the answer of last resort, so its text is cut until the connection takes it.
	hasText := f.kind == kindFailure || f.kind == kindEnd
	for hasText && len(f.body) > 0 && errors.Is(err, qpactor.ErrTooLarge) {
		f.body = f.body[:len(f.body)/2]
		err = s.sendUncut(f, parts)
	}
	return err
}

func (s sender) sendUncut(f *frame, parts []qpactor.Buffer) error {
	head := headPool.Get().(*[]byte)
	defer headPool.Put(head)
	*head = f.appendHead((*head)[:0])
	if len(f.body) <= smallBodySize && len(parts) == 0 {
		*head = append(*head, f.body...)
		if s.wait == nil {
			return s.conn.Send(*head)
		}
		return s.conn.SendContext(s.wait, *head)
	}
	// The list stays on the stack unless there are more than two parts.
	var onStack [4]qpactor.Buffer
	all := append(onStack[:0], qpactor.Bytes(*head), qpactor.Bytes(f.body))
	all = append(all, parts...)
	if s.wait == nil {
		return s.conn.SendParts(all...)
	}
	return s.conn.SendPartsContext(s.wait, all...)
}

// lengthOf returns the total number of bytes in the buffers.
func lengthOf(buffers []qpactor.Buffer) (n int) {
	for _, buffer := range buffers {
		n += buffer.Len()
	}
	return n
}

// holdBuffer keeps a buffer's memory from being reused until the result is closed, even if its
// owner releases it. It registers nothing, and never waits.
func holdBuffer(buffer qpactor.Buffer) (*qpactor.Region, error) {
	const noRights = 0
	return qpactor.Memory{}.Grant(buffer, noRights)
}
