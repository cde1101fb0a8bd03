package rpc

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Handlers that have started may take the backlog to this many times its limit before Reply waits.
	backlogFactor = 4
	// A goroutine other than the handler's may be answering many clients, so it waits for one only Conn.StallTimeout divided by this.
	sharedStallDivisor = 10
)

func errBacklog(why string) error {
	return &StatusError{CodeBacklog, fmt.Sprintf("the reply was dropped, since too many bytes of others have yet to be taken, and %s; "+
		"make fewer large calls at once, offer memory for them, or raise ServerConfig.MaxClientBytes and MaxBytes", why)}
}

// backlog is a session's answers that wait for room on a connection.
type backlog struct {
	// bytes is their size. departures counts the times that it, or reserved, has fallen.
	bytes      atomic.Int64
	departures atomic.Uint64
	// The first of the replies that wait to join has its token in turn, and hears through fell when there may be room.
	turn, fell chan struct{}

	mu sync.Mutex
	// reserved is the size of the replies that have been let in, and are not yet sent or counted in bytes.
	reserved int64
	// progress is a count that changes whenever the client takes something, and since is when its value was first seen.
	progress uint64
	since    time.Time
}

func (s *serverSession) growBacklog(size int) {
	s.backlog.bytes.Add(int64(size))
	s.server.counts.replyBytes.Add(int64(size))
}

func (s *serverSession) shrinkBacklog(size int) {
	s.growBacklog(-size)
	s.backlog.noteDeparture()
}

func (b *backlog) noteDeparture() {
	b.departures.Add(1)
	select {
	case b.fell <- struct{}{}:
	default:
	}
}

// isBehind reports whether the client must take some replies before more of its requests start.
func (s *serverSession) isBehind() bool {
	backlog, config := s.backlog.bytes.Load(), &s.server.config
	return backlog >= int64(config.MaxClientBytes) || backlog > 0 && s.server.counts.replyBytes.Load() >= int64(config.MaxBytes)
}

// reserve makes room for a copy of a reply, if the limits leave any. One always fits.
func (s *serverSession) reserve(size int) bool {
	b, config := &s.backlog, &s.server.config
	b.mu.Lock()
	defer b.mu.Unlock()
	ahead := b.bytes.Load() + b.reserved
	own, all := ahead+int64(size), s.server.reserved.Add(int64(size))+s.server.counts.replyBytes.Load()
	if ahead > 0 && (own/backlogFactor > int64(config.MaxClientBytes) || all/backlogFactor > int64(config.MaxBytes)) {
		s.server.reserved.Add(-int64(size))
		return false
	}
	b.reserved += int64(size)
	return true
}

func (s *serverSession) unreserve(size int) {
	b := &s.backlog
	s.server.reserved.Add(-int64(size))
	b.mu.Lock()
	b.reserved -= int64(size)
	b.mu.Unlock()
	b.noteDeparture()
}

// stalledFor returns for how long the client has at least taken nothing of its backlog.
func (s *serverSession) stalledFor() time.Duration {
	b := &s.backlog
	progress := b.departures.Load()
	s.mu.Lock()
	links := s.links
	s.mu.Unlock()
	for _, k := range links {
		// What a client takes on its other connection brings these replies no nearer.
		if k != nil && k.parked.Load() > 0 {
			progress += k.conn.Stats().BytesSent
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if progress != b.progress || b.since.IsZero() {
		b.progress, b.since = progress, time.Now()
	}
	return time.Since(b.since)
}

// reserveCopy waits in turn until there is room for a copy of the call's reply. Meanwhile the
// bytes stay the handler's, so a client that is far behind costs no more memory.
func (c *Call) reserveCopy(size int) error {
	s, b := c.link.session, &c.link.session.backlog
	if len(b.turn) == 0 && s.reserve(size) {
		return nil
	}
	if c.link.conn.Loop().MayWait() != nil {
		return errBacklog("an inline callback cannot wait for them")
	}
	stallLimit := c.stallLimit()
	check := time.NewTimer(stallLimit)
	defer check.Stop()
	// Until it is first in line it waits for the turn, and from then on for the backlog to fall.
	turn, fell := b.turn, (chan struct{})(nil)
	for {
		left := stallLimit - s.stalledFor()
		if left <= 0 {
			return errBacklog(fmt.Sprintf("the client has taken none for %v", stallLimit))
		}
		check.Reset(left)
		select {
		case turn <- struct{}{}:
			turn, fell = nil, b.fell
			defer func() { <-b.turn }()
		case <-fell:
		case <-check.C:
		case <-c.ctx.Done():
			return whyEnded(&c.ctx)
		}
		if turn == nil && s.reserve(size) {
			return nil
		}
	}
}

// stallLimit returns how long a reply waits for a client that takes nothing.
func (c *Call) stallLimit() time.Duration {
	limit := stallTimeout(&c.link.session.server.config.Conn)
	if handlerHasReturned := c.steps.Load() > 0; handlerHasReturned {
		return limit / sharedStallDivisor
	}
	return limit
}
