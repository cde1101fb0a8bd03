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

// A goroutine that yields, or that Go's poller wakes, goes to the back of the run queue. Behind goroutines that compute it waits
// there for a time slice of each, and a large transfer would do so for each window. But one that a timer or a channel wakes runs next.
// So while the process is starved of CPU, its loops' workers neither yield nor sleep in the poller. They stand by on channels, and
// are woken by a timer after each time slice, or sooner by one another.

const (
	// timeSlice is the least that the runtime lets a goroutine compute before it preempts it.
	timeSlice = 10 * time.Millisecond
	// The timer is due within any time slice, and also by the next yield of a worker that is merely busy.
	tickEvery = longestRun - time.Millisecond
	// After each time slice of others, workers may wait this long in all for a peer's answer before they give up the P.
	longestHold = 3 * time.Millisecond
	// Loops stand by for no longer than this after the last heavy pass or CM event.
	longestStandby = time.Second
)

// starved reports whether goroutines that compute keep the process's loops waiting for a P.
func starved() bool { return standby.on.Load() }

// watchForStarvation comes before the worker gives up its P. Light traffic is not worth a timer: it waits no more often than over TCP.
func (r *Reactor) watchForStarvation() {
	if r.rounds.midExchange {
		r.rounds.midExchange = false
		standby.noteTraffic()
	}
}

// standBy is the worker's sleep in a starved process.
func (r *Reactor) standBy() []sys.Ready {
	if standby.passOn(r) {
		<-r.sleeper.call
	}
	return r.sleeper.set.Poll()
}

// standby is shared by all loops, since of two timers that are due together only one's goroutine runs next.
var standby standbyList

type standbyList struct {
	// on is set while the process is starved. It changes under mu.
	on atomic.Bool
	// traffic is set once a loop is in the middle of an exchange, and cleared by each tick.
	traffic atomic.Bool

	mu    sync.Mutex
	loops []*Reactor
	timer *time.Timer
	// setAt is when the timer was set, and zero while it is not.
	setAt, lastTraffic time.Time
	// hold is what is left of longestHold, and queued how many goroutines were runnable at the last tick.
	hold   time.Duration
	queued uint64
	sample [1]metrics.Sample
	// asleep and sets are the loops that are being looked at, and their descriptors.
	asleep []*Reactor
	sets   sys.Readers
}

func (b *standbyList) add(r *Reactor) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.loops = append(b.loops, r)
}

func (b *standbyList) remove(r *Reactor) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.loops = slices.DeleteFunc(b.loops, func(other *Reactor) bool { return other == r })
}

// noteTraffic sets the timer, whose lateness shows that the process is starved.
func (b *standbyList) noteTraffic() {
	if b.traffic.Load() {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.traffic.Store(true)
	if b.setAt.IsZero() {
		b.setTimerLocked(time.Now())
	}
}

func (b *standbyList) setTimerLocked(now time.Time) {
	b.setAt = now
	if b.timer == nil {
		b.timer = time.AfterFunc(tickEvery, b.tick)
	} else {
		b.timer.Reset(tickEvery)
	}
}

func (b *standbyList) tick() {
	if b.review() {
		b.watch()
	}
}

// review wakes the loops that have events, and reports whether the process has just been found starved.
func (b *standbyList) review() (began bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	late := now.Sub(b.setAt) >= timeSlice
	traffic := b.traffic.Swap(false)
	if traffic {
		b.lastTraffic = now
	}
	began = late && !b.on.Load()
	if began {
		b.on.Store(true)
	}
	b.setAt = time.Time{}
	if traffic || b.on.Load() {
		b.setTimerLocked(now)
	}
	if !b.on.Load() {
		return false
	}
	b.queued = b.runnableLocked()
	if late {
		b.hold = longestHold
	}
	if began {
		b.wakeAllLocked()
	} else {
		b.wakeReadyLocked(0)
	}
	return began
}

// watch goes through the run queue again and again, and ends the standby as soon as that is quick.
func (b *standbyList) watch() {
	// Now and then the runtime takes a goroutine out of turn, so one quick round proves nothing.
	for quick := 0; quick < 2 && b.hasTraffic(); {
		began := time.Now()
		runtime.Gosched()
		quick++
		if time.Since(began) >= timeSlice {
			quick = 0
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.on.Store(false)
	b.wakeAllLocked()
}

func (b *standbyList) hasTraffic() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.loops) > 0 && time.Since(b.lastTraffic) < longestStandby
}

// passOn is for a worker that is about to stand by. It gives the rest of its time slice to a loop that has events, which may be its own.
// It reports false if the standby has ended.
func (b *standbyList) passOn(from *Reactor) (standing bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.on.Load() {
		return false
	}
	// A goroutine that has been readied runs next, but only if no other is readied after it.
	if !from.turn.isFree() || b.runnableLocked() > b.queued {
		return true
	}
	began := time.Now()
	b.wakeReadyLocked(max(b.hold, 0))
	b.hold -= time.Since(began)
	return true
}

func (b *standbyList) runnableLocked() uint64 {
	b.sample[0].Name = "/sched/goroutines/runnable:goroutines"
	metrics.Read(b.sample[:])
	return b.sample[0].Value.Uint64()
}

// wakeAllLocked has each worker choose its way of sleeping again. Wake would miss one whose turn a sender holds.
func (b *standbyList) wakeAllLocked() {
	for _, r := range b.loops {
		r.sleeper.ring()
	}
}

// wakeReadyLocked wakes the sleeping loops that have events, or get some within limit.
func (b *standbyList) wakeReadyLocked(limit time.Duration) {
	b.sets.Reset()
	for _, r := range b.loops {
		if r.turn.isFree() {
			b.asleep = append(b.asleep, r)
			b.sets.Add(r.sleeper.set.FD())
		}
	}
	b.sets.Wait(limit)
	for i, r := range b.asleep {
		if b.sets.Ready(i) {
			r.Wake()
		}
	}
	clear(b.asleep)
	b.asleep = b.asleep[:0]
}
