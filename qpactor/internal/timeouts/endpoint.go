package timeouts

import "time"

// Endpoint is how long a datagram endpoint has been idle, and how long its close has stood still.
// The zero value is ready.
type Endpoint struct {
	last    Counts
	idle    stopwatch
	stalled stopwatch
}

// Counts is an endpoint's totals since it opened.
type Counts struct {
	// Moved counts the datagrams that have arrived, and those that were accepted for sending.
	Moved uint64
	// Settled counts the accepted datagrams that have left or failed.
	Settled uint64
}

// Tick adds elapsed to whichever limit is running. It returns None, Idle or CloseStalled.
func (e *Endpoint) Tick(elapsed time.Duration, limits Limits, closing bool, now Counts) Expiry {
	idle := e.idle.tick(now.Moved == e.last.Moved, elapsed)
	stalled := e.stalled.tick(closing && now.Settled == e.last.Settled, elapsed)
	e.last = now
	switch {
	case nearlyReached(stalled, limits.Close):
		return CloseStalled
	case fullyReached(idle, limits.Idle) && !closing:
		return Idle
	}
	return None
}
