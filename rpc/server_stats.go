package rpc

import "sync/atomic"

// ServerStats is a server's counters, which only rise, and its present levels.
type ServerStats struct {
	// Clients is the sessions that have not ended. Sessions counts all that
	// ever opened, and Fallbacks those of them on ServerConfig.Fallback.
	Clients             int
	Sessions, Fallbacks uint64

	// Calls counts the requests that started, and Refused those that were turned away unstarted, by a limit or a shutdown.
	Calls, Refused uint64
	// Expired counts the requests that were not started because their deadline had passed on the way.
	Expired uint64
	// Canceled counts the calls whose context had ended by the answer, and
	// Failed the others that were answered with an error. Panics counts those in handlers and hooks.
	Canceled, Failed, Panics uint64

	// InFlight is the unanswered requests, and RequestBytes the size of those that exceed 64 KiB.
	InFlight     int
	RequestBytes int64
	// ReplyBytes is the size of the answers that wait for their clients to take earlier ones.
	ReplyBytes int64
}

type serverCounts struct {
	sessions, fallbacks, calls, refused, expired, canceled, failed, panics atomic.Uint64
	inFlight, requestBytes, replyBytes                                     atomic.Int64
}

// Stats returns the server's figures, which are not all of one instant.
func (s *Server) Stats() ServerStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := &s.counts
	return ServerStats{
		Clients: len(s.sessions), Sessions: n.sessions.Load(), Fallbacks: n.fallbacks.Load(),
		Calls: n.calls.Load(), Refused: n.refused.Load(), Expired: n.expired.Load(),
		Canceled: n.canceled.Load(), Failed: n.failed.Load(), Panics: n.panics.Load(),
		InFlight: int(n.inFlight.Load()), RequestBytes: n.requestBytes.Load(), ReplyBytes: n.replyBytes.Load(),
	}
}

// ClientStats is a client's counters, which only rise, and its present levels.
type ClientStats struct {
	// Conns is the connections that new calls use: none between sessions, and two once bulk has its own.
	Conns int
	// Sessions counts the times that the client got a server, and Fallbacks those of them on ClientConfig.Fallback.
	Sessions, Fallbacks, FailedDials uint64

	// Calls counts those made, and Failed those that gave an error. Resent counts the repeats of unstarted requests.
	Calls, Failed, Resent uint64
	// InFlight is the requests that a server has yet to answer, cancelled ones too.
	// Waiting is the calls that wait for a connection, or for a place within the server's limits.
	InFlight, Waiting int
}

type clientCounts struct {
	sessions, fallbacks, failedDials, calls, failed, resent atomic.Uint64
	async                                                   atomic.Int64
}

// Stats returns the client's figures, which are not all of one instant.
func (c *Client) Stats() ClientStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := &c.counts
	stats := ClientStats{
		Sessions: n.sessions.Load(), Fallbacks: n.fallbacks.Load(), FailedDials: n.failedDials.Load(),
		Calls: n.calls.Load(), Failed: n.failed.Load(), Resent: n.resent.Load(), Waiting: c.waiting.length(),
	}
	for s := range c.sessions {
		stats.InFlight += len(s.calls)
	}
	if s := c.current; s != nil {
		if stats.Conns = 1; s.conns[roleBulk] != nil {
			stats.Conns = 2
		}
	}
	return stats
}
