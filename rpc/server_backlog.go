package rpc

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// No new request starts once the backlog is at its limit. Handlers that have already started
	// may grow it to backlogFactor times that limit before Reply waits.
	backlogFactor = 4
	// sharedStallDivisor shortens Conn.StallTimeout for a Reply that comes after its handler has
	// returned. The goroutine that makes such a reply may be answering many other clients too.
	sharedStallDivisor = 10
)

// backlog accounts for a session's answers that wait to be sent. It keeps a client that does not
// receive its replies from using up the server's memory.
type backlog struct {
	// bytes is the size of the answers that wait.
	bytes atomic.Int64
	// departures counts the times that bytes or reserved has fallen.
	departures atomic.Uint64
	// firstWaiter serves as a lock, for which large replies queue when the backlog is full. A reply
	// takes the lock by sending to the channel. Only the reply that has the lock receives from
	// shrunk, which is signalled when there may be room.
	firstWaiter, shrunk chan struct{}

	mu sync.Mutex
	// reserved is the size of the replies that have room, but are neither sent nor counted in
	// bytes.
	reserved int64
	// progress is the last value seen of a count that changes whenever the client receives
	// something, and progressAt is when that value was first seen.
	progress   uint64
	progressAt time.Time
}

func (b *backlog) noteDeparture() {
	b.departures.Add(1)
	nudge(b.shrunk)
}

func (s *Session) growBacklog(size int) {
	s.backlog.bytes.Add(int64(size))
	s.server.counts.replyBytes.Add(int64(size))
}

func (s *Session) shrinkBacklog(size int) {
	s.growBacklog(-size)
	s.backlog.noteDeparture()
}

// isBacklogged reports whether the client must receive some replies before more of its requests
// start. The server's overall limit holds back only clients that have replies waiting.
func (s *Session) isBacklogged() bool {
	config := &s.server.config
	own := s.backlog.bytes.Load()
	if own >= int64(config.MaxClientBytes) {
		return true
	}
	return own > 0 && s.server.counts.replyBytes.Load() >= int64(config.MaxBytes)
}

// reserveReply reserves room for a copy of a reply, and reports whether the limits left any. A
// reply always fits if no other reply to this client is waiting.
func (s *Session) reserveReply(size int) bool {
	b := &s.backlog
	server := s.server
	b.mu.Lock()
	defer b.mu.Unlock()
	ahead := b.bytes.Load() + b.reserved
	clientTotal := ahead + int64(size)
	serverReserved := server.reservedReplyBytes.Add(int64(size))
	serverTotal := serverReserved + server.counts.replyBytes.Load()
	// The totals are divided because multiplying a limit could overflow.
	overLimit := clientTotal/backlogFactor > int64(server.config.MaxClientBytes) ||
		serverTotal/backlogFactor > int64(server.config.MaxBytes)
	if ahead > 0 && overLimit {
		server.reservedReplyBytes.Add(-int64(size))
		return false
	}
	b.reserved += int64(size)
	return true
}

func (s *Session) unreserveReply(size int) {
	b := &s.backlog
	s.server.reservedReplyBytes.Add(-int64(size))
	b.mu.Lock()
	b.reserved -= int64(size)
	b.mu.Unlock()
	b.noteDeparture()
}

// stalledFor returns a lower bound for how long the client has received nothing of its backlog.
func (s *Session) stalledFor() time.Duration {
	b := &s.backlog
	progress := b.departures.Load()
	s.mu.Lock()
	conns := slices.Clone(s.conns)
	s.mu.Unlock()
	for _, conn := range conns {
		// Only a connection with blocked answers counts. What the client receives on its other
		// connections makes no room for those answers.
		if conn.blockedAnswers.Load() > 0 {
			progress += conn.actor.Stats().BytesSent
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if progress != b.progress || b.progressAt.IsZero() {
		b.progress = progress
		b.progressAt = time.Now()
	}
	return time.Since(b.progressAt)
}

// awaitReplyRoom reserves room for a copy of the call's reply, and waits behind earlier replies if
// there is none. The bytes stay in the handler's memory meanwhile, so a client that is far behind
// costs no more memory.
func (c *Call) awaitReplyRoom(size int) error {
	session := c.conn.session
	b := &session.backlog
	othersWait := len(b.firstWaiter) > 0
	if !othersWait && session.reserveReply(size) {
		return nil
	}
	if c.conn.actor.Loop().MayWait() != nil {
		return backlogError("an inline callback cannot wait for room")
	}
	stallLimit := c.stallLimit()
	stallCheck := time.NewTimer(stallLimit)
	defer stallCheck.Stop()

	// The reply first waits to become the first waiter, and then for the backlog to shrink. In each
	// phase the other phase's channel is nil.
	becomeFirst := b.firstWaiter
	var shrunk chan struct{}
	for {
		left := stallLimit - session.stalledFor()
		if left <= 0 {
			return backlogError(fmt.Sprintf("the client has received nothing for %v", stallLimit))
		}
		stallCheck.Reset(left)
		select {
		case becomeFirst <- struct{}{}:
			defer func() { <-b.firstWaiter }()
			becomeFirst = nil
			shrunk = b.shrunk
		case <-shrunk:
		case <-stallCheck.C:
		case <-c.ctx.Done():
			return whyEnded(&c.ctx)
		}
		isFirst := becomeFirst == nil
		if isFirst && session.reserveReply(size) {
			return nil
		}
	}
}

// stallLimit returns how long the call's reply waits for a client that receives nothing.
func (c *Call) stallLimit() time.Duration {
	limit := inEffect(c.conn.session.server.config.Conn.StallTimeout)
	// halvesDone counts the answer and the handler's return. The answer has not been sent yet, so a
	// count above 0 means that the handler has returned.
	handlerHasReturned := c.halvesDone.Load() > 0
	if handlerHasReturned {
		return limit / sharedStallDivisor
	}
	return limit
}

func backlogError(why string) error {
	return &StatusError{
		Code: CodeBacklog,
		Message: "the reply was dropped, since too many bytes of earlier replies are waiting, and " + why +
			"; make fewer large calls at once, offer memory for them, " +
			"or raise ServerConfig.MaxClientBytes and MaxBytes",
	}
}
