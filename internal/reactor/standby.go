package reactor

import (
	"runtime"
	"runtime/metrics"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Standby is how workers sleep while the process is starved of CPU.
//
// A goroutine that yields, or that Go's poller wakes, goes to the back of the run queue. There it
// waits a time slice for each goroutine that is computing, and a large transfer would pay that wait
// for every window. But a goroutine that a timer or a channel wakes runs next.
//
// So in a starved process the workers neither yield nor sleep in Go's poller. Each stands by on a
// channel, and is woken by a timer after each time slice, or sooner by another loop's worker. The
// same timer detects the starvation, by firing late.

const (
	// timeSlice is the least time for which the runtime lets a goroutine compute before preempting
	// it.
	timeSlice = 10 * time.Millisecond
	// tickEvery is the period of the timer. It is short enough to fall due within any time slice,
	// and also before the next yield of a worker that is merely busy, which must not look like
	// starvation.
	tickEvery = longestRun - time.Millisecond
	// standbyWaitBudget is how long the workers may wait in all for their peers' answers, after
	// each time slice of other goroutines, before they give up the P.
	standbyWaitBudget = 3 * time.Millisecond
	// longestStandby is how long a standby may go on after the last heavy pass or CM event.
	longestStandby = time.Second
	// quickYieldsToEnd is how many yields in a row must come back within a time slice to end a
	// standby. One quick yield proves nothing, because now and then the runtime takes a goroutine
	// out of order.
	quickYieldsToEnd = 2
)

// standby is shared by all the loops of the process. With a timer for each loop, several timers
// would fall due together, and only one of their goroutines would run next.
var standby standbyState

// standbyState may be used by any goroutine. The atomic fields may be read without a lock, and mu
// guards all the others.
type standbyState struct {
	// starved is set while the process is starved. It changes under mu.
	starved atomic.Bool
	// sawTraffic is set when a loop is in the middle of an exchange, and cleared by each tick.
	sawTraffic atomic.Bool

	mu    sync.Mutex
	loops []*Reactor
	timer *time.Timer
	// timerSetAt is when the timer was set. It is zero while the timer is not set.
	timerSetAt time.Time
	// lastTraffic is the time of the last tick that found sawTraffic set.
	lastTraffic time.Time
	// waitBudget is what is left of standbyWaitBudget.
	waitBudget time.Duration
	// runnableAtTick is how many goroutines were runnable at the last tick.
	runnableAtTick uint64

	// The rest is scratch space, which is kept so that a tick allocates nothing.
	sample    [1]metrics.Sample
	asleep    []*Reactor
	epollSets sys.Readers
}

// starved reports whether goroutines that compute are keeping the process's loops waiting for a P.
func starved() bool { return standby.starved.Load() }

// watchForStarvation is called before the worker gives up its P, and starts the timer if the loop
// is in the middle of an exchange. Light traffic is not worth a timer, because it waits for a P no
// more often than it would over TCP.
func (r *Reactor) watchForStarvation() {
	if r.periodic.midExchange {
		r.periodic.midExchange = false
		standby.noteTraffic()
	}
}

// standBy is the worker's sleep in a starved process. It returns the descriptors that are ready.
func (r *Reactor) standBy() []sys.Ready {
	if standby.handOverTimeSlice(r) {
		<-r.sleeper.standbyWake
	}
	return r.sleeper.set.Poll()
}

func (s *standbyState) add(r *Reactor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loops = append(s.loops, r)
}

func (s *standbyState) remove(r *Reactor) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.loops = slices.DeleteFunc(s.loops, func(other *Reactor) bool { return other == r })
}

// noteTraffic makes sure that the timer is set.
func (s *standbyState) noteTraffic() {
	if s.sawTraffic.Load() {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sawTraffic.Store(true)
	if s.timerSetAt.IsZero() {
		s.setTimerLocked(time.Now())
	}
}

func (s *standbyState) setTimerLocked(now time.Time) {
	s.timerSetAt = now
	if s.timer == nil {
		s.timer = time.AfterFunc(tickEvery, s.tick)
	} else {
		s.timer.Reset(tickEvery)
	}
}

// tick is the timer's func. The goroutine of the tick that begins a standby stays to end it.
func (s *standbyState) tick() {
	began := s.checkAndWake()
	if began {
		s.yieldUntilQuick()
		s.end()
	}
}

// checkAndWake begins a standby if the timer was late, and reports whether it did. During a standby
// it wakes the loops that have events.
func (s *standbyState) checkAndWake() (began bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	late := now.Sub(s.timerSetAt) >= timeSlice
	sawTraffic := s.sawTraffic.Swap(false)
	if sawTraffic {
		s.lastTraffic = now
	}
	began = late && !s.starved.Load()
	if began {
		s.starved.Store(true)
	}
	s.timerSetAt = time.Time{}
	if sawTraffic || s.starved.Load() {
		s.setTimerLocked(now)
	}
	if !s.starved.Load() {
		return false
	}
	s.runnableAtTick = s.countRunnableLocked()
	if late {
		s.waitBudget = standbyWaitBudget
	}
	if began {
		s.wakeAllLocked()
	} else {
		s.wakeReadyLocked(0)
	}
	return began
}

// yieldUntilQuick goes through the run queue again and again, until that is quick or the traffic
// has stopped.
func (s *standbyState) yieldUntilQuick() {
	quickYields := 0
	for quickYields < quickYieldsToEnd && s.hasRecentTraffic() {
		began := time.Now()
		runtime.Gosched()
		if time.Since(began) < timeSlice {
			quickYields++
		} else {
			quickYields = 0
		}
	}
}

func (s *standbyState) hasRecentTraffic() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.loops) > 0 && time.Since(s.lastTraffic) < longestStandby
}

func (s *standbyState) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.starved.Store(false)
	s.wakeAllLocked()
}

// handOverTimeSlice is called by a worker that is about to stand by. It gives the rest of the time
// slice to a loop that has events, which may be the caller's own. It reports false if the standby
// has ended, so that the worker must not wait on its channel.
func (s *standbyState) handOverTimeSlice(from *Reactor) (stillStarved bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.starved.Load() {
		return false
	}
	// A goroutine that has been readied runs next only if no other is readied after it. So nobody
	// more is woken if this loop is in use again, or if some goroutine has been readied since the
	// tick.
	if !from.turn.isFree() || s.countRunnableLocked() > s.runnableAtTick {
		return true
	}
	began := time.Now()
	s.wakeReadyLocked(max(s.waitBudget, 0))
	s.waitBudget -= time.Since(began)
	return true
}

func (s *standbyState) countRunnableLocked() uint64 {
	s.sample[0].Name = "/sched/goroutines/runnable:goroutines"
	metrics.Read(s.sample[:])
	return s.sample[0].Value.Uint64()
}

// wakeAllLocked has each worker choose its way of sleeping again. It does not use Reactor.Wake,
// which would leave a worker asleep while a sender holds its turn.
func (s *standbyState) wakeAllLocked() {
	for _, r := range s.loops {
		r.sleeper.wake()
	}
}

// wakeReadyLocked waits up to limit for any sleeping loop to have events, and wakes those that do.
func (s *standbyState) wakeReadyLocked(limit time.Duration) {
	s.epollSets.Reset()
	for _, r := range s.loops {
		if r.turn.isFree() {
			s.asleep = append(s.asleep, r)
			s.epollSets.Add(r.sleeper.set.FD())
		}
	}
	s.epollSets.Wait(limit)
	for i, r := range s.asleep {
		if s.epollSets.Ready(i) {
			r.Wake()
		}
	}
	clear(s.asleep)
	s.asleep = s.asleep[:0]
}
