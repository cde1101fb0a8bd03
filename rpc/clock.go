package rpc

import (
	"context"
	"time"
)

// This file carries a deadline between two hosts whose clocks do not agree. If a request had only a
// timeout, the timeout would start afresh on arrival, however long the request had been on its way.
// So a request also has a send time, counted from an epoch that the client chose just before it
// dialled. The server estimates that epoch on its own clock, and takes each request's delay off its
// timeout.

// clockDrift bounds how fast two hosts' clocks drift apart: one part in 4,096, which is 244 ppm.
const clockDrift = 4096

// clientClock is a server's estimate of a client's epoch. No request arrives before it was sent, so
// its arrival less its send time is the latest that the epoch can have been. The request that
// travels fastest gives the best estimate.
type clientClock struct {
	// epoch is the estimate, or the zero Time if there is none.
	epoch time.Time
	// measured is when the estimate was made. The older it is, the more drift is allowed for.
	measured time.Time
}

// delayOf returns a lower bound for how long a request has been on its way, and improves the
// estimate if it can. A sendTime of 0 discards the estimate.
func (c *clientClock) delayOf(sendTime time.Duration, arrival time.Time) time.Duration {
	if sendTime == 0 {
		*c = clientClock{}
		return 0
	}
	latestEpoch := arrival.Add(-sendTime)
	if !c.epoch.IsZero() {
		drift := arrival.Sub(c.measured) / clockDrift
		if delay := latestEpoch.Sub(c.epoch) - drift; delay > 0 {
			return delay
		}
	}
	c.epoch = latestEpoch
	c.measured = arrival
	return 0
}

// sendTime returns the send time for a request whose timeout begins now. It returns 0, which leaves
// the field out, if the server does not take send times or must discard its estimate.
func (s *clientSession) sendTime(now time.Time) time.Duration {
	if s.features&featureSendTime == 0 {
		return 0
	}
	if s.clockNeedsReset.Load() {
		s.clockNeedsReset.Store(false)
		return 0
	}
	return now.Sub(s.epoch)
}

// checkLateness handles a server that says a call is past its deadline, although by the client's
// clock it is not. That happens after the client's clock has stood still, as it does while a host
// is suspended. The server is then told to discard its estimate, and a request that did not run is
// sent again.
func (s *clientSession) checkLateness(ctx context.Context, r result) result {
	if !r.late {
		return r
	}
	if deadline, _ := ctx.Deadline(); time.Until(deadline) <= 0 {
		return r
	}
	s.clockNeedsReset.Store(true)
	if r.outcome == failedNotRun {
		return result{outcome: serverBusy}
	}
	return r
}
