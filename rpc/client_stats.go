package rpc

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// ClientStats holds a client's counters, which only rise, and its present levels.
type ClientStats struct {
	// Conns is the number of connections that new calls use. A session has one, and two once bulk
	// data has its own, or else one more than it has rails. Rails counts those rails.
	Conns, Rails int
	// ConnsLost counts the connections that failed while their session went on by its rails.
	ConnsLost uint64
	// CopiedBytes counts the bytes of offers that were copied although their parts were large
	// enough for a key, because the device would not register them.
	CopiedBytes uint64
	// Sessions counts the times that the client got a server, and Fallbacks counts the times that
	// the session was on ClientConfig.Fallback. FailedDials counts the dials that gave an error.
	Sessions, Fallbacks, FailedDials uint64

	// Calls counts the calls that were made, and Failed counts those that gave an error. Resent
	// counts the times that a request was sent again because the server had not started it.
	Calls, Failed, Resent uint64
	// InFlight is the number of requests that a server has yet to answer, cancelled ones included.
	// Waiting is the number of calls that wait for a connection, or for room within the server's
	// limits.
	InFlight, Waiting int
}

type clientCounts struct {
	sessions, fallbacks, failedDials, calls, failed, resent atomic.Uint64
	connsLost, copiedBytes                                  atomic.Uint64
	// async is the number of unfinished calls of Client.Go.
	async atomic.Int64
}

// Stats returns the client's figures. They are not all read at the same instant.
func (c *Client) Stats() ClientStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	stats := ClientStats{
		ConnsLost:   c.counts.connsLost.Load(),
		CopiedBytes: c.counts.copiedBytes.Load(),
		Sessions:    c.counts.sessions.Load(),
		Fallbacks:   c.counts.fallbacks.Load(),
		FailedDials: c.counts.failedDials.Load(),
		Calls:       c.counts.calls.Load(),
		Failed:      c.counts.failed.Load(),
		Resent:      c.counts.resent.Load(),
		Waiting:     c.waiting.length(),
	}
	for s := range c.sessions {
		stats.InFlight += len(s.calls)
	}
	stats.Conns = len(c.connsLocked(roleMain)) + len(c.connsLocked(roleBulk))
	for _, s := range c.active {
		if s.hasRails() {
			stats.Rails += len(s.usableLocked(roleBulk))
		}
	}
	return stats
}

// connsLocked returns the usable connections of the active sessions that have a role.
func (c *Client) connsLocked(as role) (conns []*clientConn) {
	for _, s := range c.active {
		conns = append(conns, s.usableLocked(as)...)
	}
	return conns
}

// Carriers says what moves the bytes of each connection that ClientStats.Conns counts: first the
// main ones, and then those for bulk data. The slice is the caller's.
func (c *Client) Carriers() (carriers []verbs.Carrier) {
	c.mu.Lock()
	conns := append(c.connsLocked(roleMain), c.connsLocked(roleBulk)...)
	c.mu.Unlock()
	for _, conn := range conns {
		carriers = append(carriers, conn.actor.QP().Carrier())
	}
	return carriers
}
