package reactor

import "time"

const (
	// The sweep has a tier for each of these intervals: a second, half that, and so on down to about 2 ms.
	slowestSweep = time.Second
	sweepTiers   = 10
	// sweepsPerLimit sets the precision with which a limit is kept.
	sweepsPerLimit = 20
)

// Sweeper has timeouts too coarse to be worth a timer each.
type Sweeper interface {
	// Sweep runs on the reactor, with the time since this sweeper was last swept or enrolled.
	// It returns the shortest limit that it is still keeping, or 0 to leave the sweep.
	Sweep(elapsed time.Duration) time.Duration
}

// SweepEntry is a Sweeper's place in the sweep. It must not be copied once it has been used.
type SweepEntry struct {
	Sweeper Sweeper

	// tier is nil while the entry is not enrolled.
	tier       *sweepTier
	prev, next *SweepEntry
	last       time.Time
}

// sweepTier is the entries that are swept at one interval, so that a short limit costs only those who keep one.
type sweepTier struct {
	interval time.Duration
	// ring is the head of a circular list.
	ring  SweepEntry
	timer *time.Timer
	armed bool
}

type sweep [sweepTiers]sweepTier

func (s *sweep) init() {
	for i := range s {
		t := &s[i]
		t.interval, t.ring.prev, t.ring.next = slowestSweep>>i, &t.ring, &t.ring
	}
}

func (s *sweep) tierFor(limit time.Duration) *sweepTier {
	i := 0
	for i < sweepTiers-1 && s[i].interval > limit/sweepsPerLimit {
		i++
	}
	return &s[i]
}

func (s *sweep) stop() {
	for i := range s {
		if timer := s[i].timer; timer != nil {
			timer.Stop()
		}
	}
}

func (e *SweepEntry) linkBefore(other *SweepEntry) {
	e.prev, e.next = other.prev, other
	e.prev.next, other.prev = e, e
}

func (e *SweepEntry) unlink() {
	e.prev.next, e.next.prev = e.next, e.prev
	e.tier, e.prev, e.next = nil, nil, nil
}

// SweepWithin has e swept often enough to keep limit: it enrols e, or makes its sweeps
// more frequent. A limit of 0 does nothing. Reactor only, and also from a Sweep.
func (r *Reactor) SweepWithin(e *SweepEntry, limit time.Duration) {
	if limit > 0 && e.tier == nil {
		e.last = time.Now()
	}
	r.file(e, limit)
}

func (r *Reactor) file(e *SweepEntry, limit time.Duration) {
	t := r.sweep.tierFor(limit)
	if limit <= 0 || e.tier != nil && e.tier.interval <= t.interval {
		return
	}
	if e.tier != nil {
		e.unlink()
	}
	e.tier = t
	e.linkBefore(&t.ring)
	switch {
	case t.armed:
	case t.timer == nil:
		t.timer = r.After(t.interval, func() { r.runSweep(t) })
	default:
		t.timer.Reset(t.interval)
	}
	t.armed = true
}

func (r *Reactor) runSweep(t *sweepTier) {
	now := time.Now()
	t.armed = false
	// Entries that are filed again land behind this mark, and wait for the next round.
	var end SweepEntry
	end.linkBefore(&t.ring)
	defer end.unlink()
	for t.ring.next != &end {
		e := t.ring.next
		e.unlink()
		// Time in which this process did not run is not held against a peer.
		elapsed := min(now.Sub(e.last), 2*t.interval)
		r.Queues.SweepingSince(e.last)
		e.last = now
		r.file(e, e.Sweeper.Sweep(elapsed))
	}
}

// Reached reports whether waited is close enough to limit that the next sweep could pass it.
func Reached(waited, limit time.Duration) bool {
	return limit > 0 && waited >= limit-2*limit/sweepsPerLimit
}
