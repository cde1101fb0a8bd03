package rpc

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// ClientStats holds a client's counters, which only rise, and its present levels.
type ClientStats struct {
	// Conns is the number of connections that new calls use: none between sessions, normally one,
	// and two once bulk data has its own.
	Conns int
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
	// async is the number of unfinished calls of Client.Go.
	async atomic.Int64
}

// Stats returns the client's figures. They are not all read at the same instant.
func (c *Client) Stats() ClientStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	stats := ClientStats{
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
	if c.current != nil {
		stats.Conns = 1
		if c.current.conns[roleBulk] != nil {
			stats.Conns = 2
		}
	}
	return stats
}

// Carriers says what moves the bytes of each connection that ClientStats.Conns counts: first the
// main one, and then the one for bulk data. The slice is the caller's.
func (c *Client) Carriers() []verbs.Carrier {
	var conns [roles]*qpactor.Conn
	c.mu.Lock()
	if c.current != nil {
		conns = c.current.conns
	}
	c.mu.Unlock()
	var carriers []verbs.Carrier
	for _, conn := range conns {
		if conn != nil {
			carriers = append(carriers, conn.QP().Carrier())
		}
	}
	return carriers
}
