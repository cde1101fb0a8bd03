package pair

import (
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// phase tells all the callers of a process how far the turn has come.
type phase struct{ measuring, stopping atomic.Bool }

// caller is the logic of one client, which is the same for every contender. It checks each echo,
// and answers it with the next message.
type caller struct {
	echo.Stream
	*phase
	inFlight int
	// roundTrips is nil unless the caller times its messages.
	roundTrips *measure.Histogram
	// lastAnswer counts from started.
	lastAnswer time.Duration
}

// started lets a caller read the monotonic clock alone, which takes half as long as time.Now.
var started = time.Now()

// answer returns the message to send for an echo, or nil once the turn is ending.
func (c *caller) answer(data []byte) (next []byte) {
	child.Check(c.Check(data))
	c.timeRoundTrip()
	if !c.stopping.Load() {
		next = c.Next()
	}
	c.Received.Add(1)
	return next
}

func (c *caller) timeRoundTrip() {
	if c.roundTrips == nil {
		return
	}
	now := time.Since(started)
	if c.measuring.Load() {
		c.roundTrips.Add(now - c.lastAnswer)
	}
	c.lastAnswer = now
}

// keepCalling passes one message after another through exchange, which returns its echo.
func (c *caller) keepCalling(exchange func([]byte) []byte) {
	next := c.Next()
	for next != nil {
		next = c.answer(exchange(next))
	}
}

// keepDoing repeats a transfer that checks itself. Until it has stopped it keeps Sent ahead of
// Received, because equal counts tell drive that the load has ended.
func (c *caller) keepDoing(transfer func()) {
	c.Sent.Add(1)
	for c.Received.Load() != c.Sent.Load() {
		transfer()
		c.finishOne()
	}
}

// finishOne counts a transfer as done. Unless the turn is ending it first counts the next one as
// sent, and the caller must then start that one.
func (c *caller) finishOne() (again bool) {
	c.timeRoundTrip()
	again = !c.stopping.Load()
	if again {
		c.Sent.Add(1)
	}
	c.Received.Add(1)
	return again
}
