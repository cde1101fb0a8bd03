package rpc

import (
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// IsTransferring reports whether a ReadOffer or a WriteOffer of c has begun and not returned.
func IsTransferring(c *Call) bool { return c.isTransferring() }

// BufferOf returns the buffer that holds c's request.
func BufferOf(c *Call) qpactor.Buffer { return c.retained }

// AgeSession moves the clock that c tells its server on by d. No call may be under way.
func AgeSession(c *Client, d time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.active[0].epoch = c.active[0].epoch.Add(-d)
}

// ConnsOf returns the connections that new calls of c use: first the main ones, and then the others.
func ConnsOf(c *Client) (conns []*qpactor.Conn) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range append(c.connsLocked(roleMain), c.connsLocked(roleBulk)...) {
		conns = append(conns, conn.actor)
	}
	return conns
}

// ServerConnsOf returns the server's ends of a session's usable connections, oldest first.
func ServerConnsOf(s *Session) (conns []*qpactor.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, conn := range s.conns {
		if conn.isUsableLocked() {
			conns = append(conns, conn.actor)
		}
	}
	return conns
}
