package reactor

import "time"

// The sweep keeps timeouts that are too coarse to be worth a timer each. It visits each actor at an
// interval that suits the shortest limit which that actor keeps.

const (
	// slowestSweep is the interval of the first tier. Each further tier has half the interval of
	// the one before, so the last of sweepTiers has about 2 ms.
	slowestSweep = time.Second
	sweepTiers   = 10
	// sweepsPerLimit is the least number of sweeps within a limit, as far as the tiers allow. It
	// sets the precision with which the limit is kept. Package qpactor/internal/timeouts ends a
	// wait two such sweeps early, so the two must change together.
	sweepsPerLimit = 20
)

// Sweeper is an actor that has timeouts for the sweep to keep.
type Sweeper interface {
	// Sweep runs on the reactor, and is given the time since this sweeper was last swept or
	// enrolled. It returns the shortest limit that it still keeps, or 0 to leave the sweep.
	Sweep(elapsed time.Duration) time.Duration
}

// SweepEntry is a Sweeper's entry in the sweep. The owner sets Sweeper once, and the other fields
// belong to the reactor. An entry must not be copied once it has been used.
type SweepEntry struct {
	Sweeper Sweeper

	// tier is nil while the entry is not enrolled.
	tier       *sweepTier
	prev, next *SweepEntry
	lastSwept  time.Time
}

// sweep is the tiers, slowest first. It belongs to the reactor.
type sweep [sweepTiers]sweepTier

// sweepTier holds the entries that are swept at one interval. With tiers, a short limit costs only
// the actors that keep one.
type sweepTier struct {
	interval time.Duration
	// head is the sentinel of a circular list.
	head  SweepEntry
	timer *time.Timer
	// armed is set while the timer is running.
	armed bool
}

func (s *sweep) init() {
	for i := range s {
		tier := &s[i]
		tier.interval = slowestSweep >> i
		tier.head.prev = &tier.head
		tier.head.next = &tier.head
	}
}

// SweepWithin has entry swept often enough to keep limit. It enrols the entry, or makes its sweeps
// more frequent. A limit of 0 does nothing. Reactor only, which includes a Sweep.
func (r *Reactor) SweepWithin(entry *SweepEntry, limit time.Duration) {
	if limit > 0 && entry.tier == nil {
		entry.lastSwept = time.Now()
	}
	r.placeInTier(entry, limit)
}

// placeInTier puts entry in the tier for limit, unless it is already in one that is at least as
// fast.
func (r *Reactor) placeInTier(entry *SweepEntry, limit time.Duration) {
	if limit <= 0 {
		return
	}
	tier := r.sweep.tierFor(limit)
	if entry.tier != nil {
		if entry.tier.interval <= tier.interval {
			return
		}
		entry.unlink()
	}
	entry.tier = tier
	entry.linkBefore(&tier.head)
	r.armTier(tier)
}

// tierFor returns the slowest tier that keeps limit precisely enough, or else the fastest of all.
func (s *sweep) tierFor(limit time.Duration) *sweepTier {
	i := 0
	for i < sweepTiers-1 && s[i].interval > limit/sweepsPerLimit {
		i++
	}
	return &s[i]
}

func (r *Reactor) armTier(tier *sweepTier) {
	if tier.armed {
		return
	}
	if tier.timer == nil {
		tier.timer = r.After(tier.interval, func() { r.runSweep(tier) })
	} else {
		tier.timer.Reset(tier.interval)
	}
	tier.armed = true
}

// runSweep sweeps each entry of the tier once, and places it again by the limit that it returns.
func (r *Reactor) runSweep(tier *sweepTier) {
	now := time.Now()
	tier.armed = false
	// Entries that are placed in this tier again land behind the marker, and wait for the next
	// round.
	var marker SweepEntry
	marker.linkBefore(&tier.head)
	defer marker.unlink()
	for tier.head.next != &marker {
		entry := tier.head.next
		entry.unlink()
		// The cap keeps time in which this process did not run from being held against a peer.
		elapsed := min(now.Sub(entry.lastSwept), 2*tier.interval)
		r.Queues.SweepingSince(entry.lastSwept)
		entry.lastSwept = now
		limit := entry.Sweeper.Sweep(elapsed)
		r.placeInTier(entry, limit)
	}
}

func (s *sweep) stop() {
	for i := range s {
		if timer := s[i].timer; timer != nil {
			timer.Stop()
		}
	}
}

func (e *SweepEntry) linkBefore(other *SweepEntry) {
	e.prev = other.prev
	e.next = other
	e.prev.next = e
	other.prev = e
}

func (e *SweepEntry) unlink() {
	e.prev.next = e.next
	e.next.prev = e.prev
	e.tier = nil
	e.prev = nil
	e.next = nil
}
