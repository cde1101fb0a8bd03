package rpc

import (
	"context"
	"time"
)

// A timeout alone would begin anew when its request arrives, however long that has waited on the way.
// So a request also says when it was sent, by a clock of the client's that began just before the dial.

// Two hosts' clocks are taken to drift apart by at most one part in this many, which is 244 ppm.
const clockDrift = 4096

// clientClock is what a server knows of that clock. No request arrives before it is sent, so each
// shows the latest moment at which the clock can have begun, and the quickest shows it best.
type clientClock struct {
	// zero is that moment, or the zero Time if nothing is known, and learnt is when it was shown.
	zero, learnt time.Time
}

// delayOf returns how long a request has at least been on its way. A sendTime of 0 makes it forget the clock.
func (k *clientClock) delayOf(sendTime time.Duration, arrival time.Time) time.Duration {
	if sendTime == 0 {
		*k = clientClock{}
		return 0
	}
	zero := arrival.Add(-sendTime)
	if !k.zero.IsZero() {
		drift := arrival.Sub(k.learnt) / clockDrift
		if delay := zero.Sub(k.zero) - drift; delay > 0 {
			return delay
		}
	}
	k.zero, k.learnt = zero, arrival
	return 0
}

// sendTime returns what a request with a timeout that begins now says of that.
func (s *clientSession) sendTime(now time.Time) time.Duration {
	if s.features&takesSendTimes == 0 {
		return 0
	}
	if s.clockIsOff.Load() {
		s.clockIsOff.Store(false)
		return 0
	}
	return now.Sub(s.born)
}

// checkLateness mends a server's idea of the clock if it has called a request late that is not. That
// happens after the client's clock has stood still, as in a host that was suspended.
func (s *clientSession) checkLateness(ctx context.Context, r result) result {
	if !r.late {
		return r
	}
	if deadline, _ := ctx.Deadline(); time.Until(deadline) <= 0 {
		return r
	}
	s.clockIsOff.Store(true)
	if r.fate == failedUnrun {
		return result{fate: busy}
	}
	return r
}
