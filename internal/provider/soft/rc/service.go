//go:build linux

package rc

import (
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Service is what the RC QPs of one device share. Any goroutine may use it.
type Service struct {
	// Timeouts and Rings may be changed only before the first QP is made.
	Timeouts Timeouts
	Rings    RingLimits
	// RingSlots counts the streams that have rings, or are getting them.
	RingSlots atomic.Int64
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

// NewService returns a service with the default timeouts and limits.
func NewService() *Service {
	return &Service{
		Timeouts: Timeouts{
			Stall:     30 * time.Second,
			RepeatRTR: 200 * time.Millisecond,
			RNR:       655 * time.Millisecond,
		},
		Rings: RingLimits{
			Max:           250,
			BusyTransfers: 128,
			BusyTime:      time.Second,
			IdleTransfers: 16,
			IdleTime:      2 * time.Second,
		},
	}
}

// takeRingSlot counts one more stream with rings, and reports false if that would be too many.
func (s *Service) takeRingSlot() bool {
	limit := min(s.Rings.Max, sys.DescriptorLimit()/descriptorShare)
	if s.RingSlots.Add(1) > int64(limit) {
		s.freeRingSlot()
		return false
	}
	return true
}

func (s *Service) freeRingSlot() { s.RingSlots.Add(-1) }

// slotHolder is a mailbox or a pair of rings. Its Close is slow.
type slotHolder interface{ Close() }

func (s *Service) closeAndFreeSlot(held slotHolder) {
	held.Close()
	s.freeRingSlot()
}
