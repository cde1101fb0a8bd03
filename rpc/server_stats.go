package rpc

import (
	"net/netip"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// ServerStats holds a server's counters, which only rise, and its present levels.
type ServerStats struct {
	// Clients is the number of sessions that have not ended.
	Clients int
	// Sessions counts the sessions that ever opened, and Fallbacks counts the sessions that opened
	// on ServerConfig.Fallback.
	Sessions, Fallbacks uint64
	// RefusedSessions counts the sessions that ServerConfig.Admit refused, or did not admit in
	// time.
	RefusedSessions uint64
	// SlicesResent counts the slices of offers that went by another rail, after theirs was lost.
	SlicesResent uint64

	// Calls counts the requests that started. Refused counts those that a limit or a shutdown
	// turned away before they started.
	Calls, Refused uint64
	// Expired counts the requests that did not start because their deadline had passed on the way.
	Expired uint64
	// Canceled counts the calls whose context had ended before they were answered, and Failed
	// counts the other calls that were answered with an error. Panics counts the panics of handlers
	// and hooks.
	Canceled, Failed, Panics uint64

	// InFlight is the number of unanswered requests.
	InFlight int
	// RequestBytes is the total size of the unanswered requests that exceed 64 KiB, and of the keys
	// that came after their requests.
	RequestBytes int64
	// ReplyBytes is the total size of the answers that wait for their clients to receive earlier
	// answers or, with rails, to confirm them.
	ReplyBytes int64
}

type serverCounts struct {
	sessions, fallbacks, calls, refused, expired, canceled, failed, panics atomic.Uint64
	refusedSessions, slicesResent                                          atomic.Uint64
	inFlight, requestBytes, replyBytes                                     atomic.Int64
}

// Stats returns the server's figures. They are not all read at the same instant.
func (s *Server) Stats() ServerStats {
	s.mu.Lock()
	defer s.mu.Unlock()
	return ServerStats{
		Clients:         len(s.sessions),
		Sessions:        s.counts.sessions.Load(),
		Fallbacks:       s.counts.fallbacks.Load(),
		RefusedSessions: s.counts.refusedSessions.Load(),
		SlicesResent:    s.counts.slicesResent.Load(),
		Calls:           s.counts.calls.Load(),
		Refused:         s.counts.refused.Load(),
		Expired:         s.counts.expired.Load(),
		Canceled:        s.counts.canceled.Load(),
		Failed:          s.counts.failed.Load(),
		Panics:          s.counts.panics.Load(),
		InFlight:        int(s.counts.inFlight.Load()),
		RequestBytes:    s.counts.requestBytes.Load(),
		ReplyBytes:      s.counts.replyBytes.Load(),
	}
}

// Rail describes one of a session's connections for bulk data.
type Rail struct {
	// Local is the server's end, and Remote the client's.
	Local, Remote netip.AddrPort
	// Device is the server's device.
	Device *verbs.Device
	// Bytes counts what has been read from offers and written to them over this connection.
	Bytes uint64
}

// Rails lists the session's connections for bulk data, oldest first. The slice is the caller's.
func (s *Session) Rails() (rails []Rail) {
	s.scheduler.mu.Lock()
	defer s.scheduler.mu.Unlock()
	for _, conn := range s.scheduler.conns {
		if conn.role != roleBulk {
			continue
		}
		actor := conn.actor
		rails = append(rails, Rail{
			Local: actor.LocalAddr(), Remote: actor.RemoteAddr(), Device: actor.Memory().Device(), Bytes: conn.bytesMoved,
		})
	}
	return rails
}
