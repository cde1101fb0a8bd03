package reactor

import "time"

const (
	fastestSweep = 2 * time.Millisecond
	slowestSweep = time.Second
	// sweepsPerLimit sets the precision with which a limit is kept.
	sweepsPerLimit = 20
)

// Sweeper has timeouts too coarse to be worth a timer each.
type Sweeper interface {
	// Sweep runs on the reactor. It returns the shortest limit that the sweeper
	// is still keeping, or 0 to leave the sweep.
	Sweep(elapsed time.Duration) time.Duration
}

type sweep struct {
	sweepers []Sweeper
	timer    *time.Timer
	interval time.Duration
	last     time.Time
	// round tells a timer that fired just before it was replaced.
	round uint64
}

// Enrol adds s to the sweep, to keep a limit. Reactor only.
func (r *Reactor) Enrol(s Sweeper, limit time.Duration) {
	r.sweep.sweepers = append(r.sweep.sweepers, s)
	r.SweepFor(limit)
}

// SweepFor makes the sweep frequent enough for limit. Reactor only.
func (r *Reactor) SweepFor(limit time.Duration) {
	s, interval := &r.sweep, min(max(limit/sweepsPerLimit, fastestSweep), slowestSweep)
	if s.timer == nil {
		s.last = time.Now()
	} else if interval >= s.interval {
		return
	}
	s.stop()
	s.interval = interval
	round := s.round
	s.timer = r.After(interval, func() {
		if s.round == round {
			r.runSweep()
		}
	})
}

func (r *Reactor) runSweep() {
	s := &r.sweep
	// Time in which this process did not run is not held against a peer.
	elapsed := min(time.Since(s.last), 2*s.interval)
	s.timer = nil
	shortest, kept := Forever, 0
	for i := 0; i < len(s.sweepers); i++ {
		if limit := s.sweepers[i].Sweep(elapsed); limit > 0 {
			shortest = min(shortest, limit)
			s.sweepers[kept] = s.sweepers[i]
			kept++
		}
	}
	clear(s.sweepers[kept:])
	s.sweepers = s.sweepers[:kept]
	for _, d := range r.attached {
		for _, q := range d.sharedQueues {
			q.ranDry = q.surelyPosted() <= 0
		}
	}
	if kept > 0 {
		r.SweepFor(shortest)
	}
}

func (s *sweep) stop() {
	s.round++
	if s.timer != nil {
		s.timer.Stop()
	}
}

// Reached reports whether waited is close enough to limit that the next sweep could pass it.
func Reached(waited, limit time.Duration) bool {
	return limit > 0 && waited >= limit-2*limit/sweepsPerLimit
}
