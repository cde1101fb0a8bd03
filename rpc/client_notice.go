package rpc

import (
	"bytes"
	"sync/atomic"
)

// noticeInbox holds a session's notices on their way to ClientConfig.OnNotice. The server sends no
// more than it has room for.
type noticeInbox struct {
	// waiting is closed when the session's last connection has ended. It is nil if the client has
	// neither OnNotice nor OnSessionEnd.
	waiting chan []byte
	// received and handled count notices, and wrap around. The client's lock guards received.
	received uint32
	handled  atomic.Uint32
}

func newNoticeInbox(config *ClientConfig) noticeInbox {
	if config.OnNotice == nil && config.OnSessionEnd == nil {
		return noticeInbox{}
	}
	return noticeInbox{waiting: make(chan []byte, maxNotices)}
}

func (n *noticeInbox) close() {
	if n.waiting != nil {
		close(n.waiting)
	}
}

func (s *clientSession) onNotice(f *frame) error {
	if s.client.config.OnNotice == nil || len(f.body) > MaxNotice {
		return violation("a notice of %d bytes that is too long, or was not asked for", len(f.body))
	}
	notice := bytes.Clone(f.body)
	s.client.mu.Lock()
	defer s.client.mu.Unlock()
	inbox := &s.notices
	isRepeat := int32(f.id-inbox.received) <= 0
	switch {
	case isRepeat && s.hasRails():
		return nil
	case f.id != inbox.received+1 || len(inbox.waiting) == maxNotices:
		return violation("the notice %d, out of order or beyond the limit", f.id)
	}
	inbox.received++
	inbox.waiting <- notice
	return nil
}

// deliverNotices runs the user's callbacks for a session, until that has ended.
func (s *clientSession) deliverNotices() {
	c := s.client
	inbox := &s.notices
	for notice := range inbox.waiting {
		if c.lifetime.Err() != nil {
			continue
		}
		c.config.OnNotice(s.peer, notice)
		handled := inbox.handled.Add(1)
		if len(inbox.waiting) == 0 || handled%(maxNotices/4) == 0 {
			// If the connection has ended, the session either ends too or reports the count again.
			s.sendOnMain(&frame{kind: kindNoticed, id: handled})
		}
	}
	if c.config.OnSessionEnd != nil {
		c.mu.Lock()
		cause := s.cause
		c.mu.Unlock()
		c.config.OnSessionEnd(s.peer, cause)
	}
}
