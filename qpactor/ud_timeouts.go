package qpactor

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/timeouts"
)

// Sweep keeps the endpoint's time limits, by the rules of package timeouts. It returns the limit
// that still applies, or 0. It runs on the reactor.
func (v *endpointEvents) Sweep(elapsed time.Duration) (limit time.Duration) {
	e := (*Endpoint)(v)
	e.actor.Lock()
	defer e.actor.Unlock()
	if !e.life.IsOpen() {
		return 0
	}
	limits := timeouts.Limits{Idle: e.settings.IdleTimeout, Close: e.settings.CloseTimeout}
	closing := e.life.Intent() != lifecycle.Stay
	counts := timeouts.Counts{
		Moved:   e.inbox.messages + e.dropped.Load() + e.outbox.accepted,
		Settled: e.outbox.sent + e.outbox.unsent,
	}
	switch e.clocks.Tick(elapsed, limits, closing, counts) {
	case timeouts.Idle:
		e.closeIdleLocked(limits.Idle)
		return 0
	case timeouts.CloseStalled:
		stalled := fmt.Errorf("%w: the close made no progress for %v (Config.CloseTimeout), "+
			"and %d datagrams have not left", ErrStalled, limits.Close, e.outbox.outstanding())
		e.abortLocked(errors.Join(stalled, e.link.BufferError()))
		return 0
	default:
		return limits.Shortest(timeouts.State{Closing: closing})
	}
}
