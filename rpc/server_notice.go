package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// A session holds at most so many notices, and bytes of them, that its client has yet to handle.
const (
	maxNotices     = 256
	maxNoticeBytes = 1 << 20
)

var errNoticesFull = fmt.Errorf("the client has yet to handle its earlier notices: %w", qpactor.ErrWouldBlock)

// noticeQueue keeps a session's notices until the client has handled them. They all go on one
// connection, which keeps them in order. If that is lost they go again on another, and the client
// skips those that it has had.
type noticeQueue struct {
	// mu is taken before the session's lock.
	mu      sync.Mutex
	waiting fifo.Queue[[]byte]
	bytes   int
	// handled counts the notices that have left the queue, and wraps around. The first sent of
	// those in the queue have been given to conn.
	handled uint32
	sent    int
	conn    *serverConn
	// end is the kindEnd that follows the last notice, or nil. endIsSent says that conn has it.
	end       *frame
	endIsSent bool
	// hasSender is set while a goroutine is sure to send all that waits.
	hasSender bool
	// shrunk is closed when notices leave the queue. It is nil while nobody waits for that.
	shrunk chan struct{}
}

// Notify pushes a copy of notice, which has up to [MaxNotice] bytes, to the client's
// ClientConfig.OnNotice. It never waits. Notices arrive once and in order, or else the session
// ends. They are in no order with replies.
//
// While the client has yet to handle 256 notices, or 1 MiB of them, Notify gives
// [qpactor.ErrWouldBlock]. A client with no OnNotice gives [errors.ErrUnsupported], and a session
// that has ended gives the cause of its context.
func (s *Session) Notify(notice []byte) error {
	_, err := s.queueNotice(notice)
	return err
}

// NotifyContext pushes a notice as [Session.Notify] does, but waits for room until ctx or the
// session ends. A callback of an Inline loop cannot wait, and gets an error where it would have to.
func (s *Session) NotifyContext(ctx context.Context, notice []byte) error {
	for {
		shrunk, err := s.queueNotice(notice)
		if shrunk == nil {
			return err
		}
		if cannotWait := s.loop.MayWait(); cannotWait != nil {
			return errors.Join(err, cannotWait)
		}
		select {
		case <-shrunk:
		case <-s.ctx.Done():
		case <-ctx.Done():
			return fmt.Errorf("%w, while waiting for the client to handle its earlier notices", whyEnded(ctx))
		}
	}
}

// queueNotice adds a copy of a notice. If there is no room, it also returns a channel that is
// closed when there may be.
func (s *Session) queueNotice(notice []byte) (shrunk <-chan struct{}, _ error) {
	if !s.features.has(featureSessions | featureNotices) {
		return nil, fmt.Errorf("notify %v: its ClientConfig has no OnNotice: %w", s.peer.Addr, errors.ErrUnsupported)
	}
	if limit := s.noticeLimit(); len(notice) > limit {
		return nil, fmt.Errorf("%w: a notice of %d bytes, and the limit is %d", qpactor.ErrTooLarge, len(notice), limit)
	}
	q := &s.notices
	q.mu.Lock()
	defer q.mu.Unlock()
	if s.ctx.Err() != nil {
		return nil, whyEnded(s.ctx)
	}
	if q.waiting.Len() == maxNotices || q.bytes+len(notice) > maxNoticeBytes {
		if q.shrunk == nil {
			q.shrunk = make(chan struct{})
		}
		return q.shrunk, errNoticesFull
	}
	q.waiting.Push(bytes.Clone(notice))
	q.bytes += len(notice)
	s.startNoticeSenderLocked()
	return nil, nil
}

func (s *Session) noticeLimit() int {
	if limit := s.server.config.Conn.MaxMessageSize; limit > 0 {
		return min(MaxNotice, limit-headerSize)
	}
	return MaxNotice
}

// startNoticeSenderLocked needs the queue's lock.
func (s *Session) startNoticeSenderLocked() {
	if s.notices.hasSender {
		return
	}
	s.notices.hasSender = true
	s.addWork()
	go func() {
		defer s.finishWork()
		s.sendNotices()
	}()
}

// queueEnd has a kindEnd sent after the notices that wait.
func (s *Session) queueEnd(end *frame) {
	s.notices.mu.Lock()
	defer s.notices.mu.Unlock()
	s.notices.end = end
	s.startNoticeSenderLocked()
}

func (s *Session) sendNotices() {
	for {
		f, conn := s.nextNotice()
		if conn == nil {
			return
		}
		if err := waitingSender(conn.actor).send(&f); isMessagesFault(err) {
			// The client's MaxMessageSize is lower than the server's. No notice may be skipped.
			s.end(err)
		}
	}
}

// nextNotice returns the next frame to send, and its connection. That is nil if nothing waits, or
// if the session has ended.
func (s *Session) nextNotice() (frame, *serverConn) {
	q := &s.notices
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.conn == nil {
		q.conn = s.mainConn()
	}
	switch {
	case q.conn == nil:
	case q.sent < q.waiting.Len():
		notice := *q.waiting.At(q.sent)
		q.sent++
		return frame{kind: kindNotice, id: q.handled + uint32(q.sent), body: notice}, q.conn
	case q.end != nil && !q.endIsSent:
		q.endIsSent = true
		return *q.end, q.conn
	}
	q.hasSender = false
	return frame{}, nil
}

// resendNotices starts again from the oldest notice, if notices went on a connection that is lost.
func (s *Session) resendNotices(lost *serverConn) {
	q := &s.notices
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.conn != lost {
		return
	}
	q.conn = nil
	q.sent = 0
	q.endIsSent = false
	if q.waiting.Len() > 0 || q.end != nil {
		s.startNoticeSenderLocked()
	}
}

// onNoticed drops the notices that the client has handled. It may repeat an earlier count.
func (q *noticeQueue) onNoticed(handled uint32) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	count := int(int32(handled - q.handled))
	if count > q.waiting.Len() {
		return violation("it has handled the notice %d, which was not sent", handled)
	}
	for range count {
		q.bytes -= len(q.waiting.Pop())
		q.handled++
		q.sent = max(q.sent-1, 0)
	}
	if q.shrunk != nil {
		close(q.shrunk)
		q.shrunk = nil
	}
	return nil
}
