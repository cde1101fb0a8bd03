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
	c.current.epoch = c.current.epoch.Add(-d)
}
