//go:build linux

package rc

import (
	"sync/atomic"
	"time"
)

// Service is what the RC QPs of one device share. Any goroutine may use it.
type Service struct {
	// Timeouts may be changed only before the first QP is made.
	Timeouts Timeouts
	// HeldBytes is how much all the streams together hold for want of receives.
	HeldBytes atomic.Int64
}

// Timeouts bound a stream's waits.
type Timeouts struct {
	// Stall is how long a message may stay unfinished with no new segment.
	Stall time.Duration
	// RepeatRTR is how long a client waits before it first repeats its opening empty WRITE. See
	// rtrRepeats for the reason.
	RepeatRTR time.Duration
	// RNR is the length of one receiver-not-ready retry, as the CM sets it on InfiniBand.
	RNR time.Duration
}

// NewService returns a service with the default timeouts.
func NewService() *Service {
	return &Service{Timeouts: Timeouts{
		Stall:     30 * time.Second,
		RepeatRTR: 200 * time.Millisecond,
		RNR:       655 * time.Millisecond,
	}}
}
