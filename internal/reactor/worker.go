package reactor

import (
	"runtime"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// This file is the main loop of the loop's worker, which holds the turn throughout.

const (
	// clockEvery bounds what the clock costs a busy worker. It reads the clock only once its passes
	// and their completions add up to this number, or when it has timed a callback.
	clockEvery = 64
	// epollEvery is the least time between two polls of the epoll set by a worker that does not
	// sleep. It sets how long a CM event or a user's descriptor waits behind a stream of messages.
	epollEvery = 50 * time.Microsecond
	// epollDelay is added to that time for each completion of the last pass, because the system
	// call also costs a loaded worker its caches.
	epollDelay = 4 * time.Microsecond
	// unwatchAfter is how many polls of the epoll set, with no sleep between them, show that it is
	// worth two system calls to stop watching the completion channels.
	unwatchAfter = 4
	// yieldEvery bounds how often a spinning worker offers its P: once in this many polls of the
	// epoll set. More would be costly, because runtime.Gosched wakes another thread.
	yieldEvery = 16
	// longestRun is how long the worker goes without yielding. It is a little under timeSlice,
	// after which the runtime takes the P by force, and then watches every P closely for a while.
	longestRun = 8 * time.Millisecond
)

// periodicWork tracks what the worker does only now and then. It belongs to the reactor.
type periodicWork struct {
	// lastEpoll is when the worker last polled the epoll set, and lastYield is when it last gave up
	// its P.
	lastEpoll, lastYield time.Duration
	// sinceClock counts the passes and completions since the worker last read the clock.
	sinceClock int
	// epolls counts the worker's polls of the epoll set since it last tried to sleep.
	epolls int
	// midExchange is set by a heavy pass or a CM event, after which more round trips are likely. It
	// is cleared when the worker next gives up its P.
	midExchange bool
}

// run is the body of the loop's worker, which starts out holding the turn. It returns when the loop
// stops, or when a callback has cost it the turn, in which case another worker has been started.
func (r *Reactor) run() {
	r.worker = goroutine.Current()
	reactorOfWorker.Store(r.worker, r)
	defer reactorOfWorker.Delete(r.worker)
	holder := new(actor.Holder)
	holder.MakePasses(func() { r.work(holder) })
}

// work is the main loop.
func (r *Reactor) work(holder *actor.Holder) {
	for !r.stopping {
		r.noteOtherSenders()
		if r.hasPosted.Load() {
			r.Queues.Submit()
			r.runPosted()
		}
		polled, hasTurn := r.pass(holder)
		if !hasTurn {
			return
		}
		r.afterPass(polled)
	}
	// stop waits for the goroutines of the scheduler's pool, and the caller may be one of those.
	go r.stop()
}

// noteOtherSenders tells the idle policy if another goroutine has queued work. It is called between
// passes, when the worker cannot have queued any itself.
func (r *Reactor) noteOtherSenders() {
	if r.dirty.Load() != nil {
		r.idle.othersSent = true
	}
}

// afterPass yields, spins or sleeps after a pass that polled that many completions. While messages
// keep coming it mostly does none of these, and reads no clock.
func (r *Reactor) afterPass(polled int) {
	heavy := polled > lightPass
	if heavy {
		r.periodic.midExchange = true
	}

	// Goroutines that the pass has readied are queued on this P, and wait until the worker yields.
	startedWorker := r.Scheduler.HasSpawned() || r.Scheduler.Starting()
	if startedWorker && !starved() {
		r.yield()
	}
	handedOff := r.idle.notePass(&r.Traffic, startedWorker && heavy)
	if handedOff && r.idle.keepsThread() && !starved() {
		r.yield()
	}

	outcome := r.followStream(polled)
	outOfWork := !heavy && outcome != streamed && !r.pending()
	shouldSleep := outOfWork && (starved() || !r.shouldSpin(handedOff))
	r.periodic.sinceClock += 1 + polled
	if shouldSleep && r.sleep() {
		return
	}

	spunInVain := outOfWork && !shouldSleep && polled == 0
	switch {
	case spunInVain && r.idle.spin.limit != Forever:
		now := r.pauseSpin(&r.idle.spin)
		r.doPeriodicWork(now, 0)
	case r.Scheduler.HasTimed() || r.periodic.sinceClock >= clockEvery:
		r.doPeriodicWork(r.now(), polled)
	}
}

// followStream finds the outcome of a pass that polled that many completions. If the pass has
// streamed, the CQs are polled from then on, because the rest of a long transfer, or the peer's
// next READ, is about to follow.
func (r *Reactor) followStream(polled int) passOutcome {
	progressed := r.Queues.Progressed()
	outcome := foundNothing
	switch {
	case polled > 0:
		outcome = completed
	case progressed:
		outcome = streamed
		r.Queues.ActivateAll()
		r.Queues.SilenceChannels()
		// Such a pass can be long, so the periodic work is looked at after it.
		r.periodic.sinceClock += clockEvery
	}
	r.idle.noteStream(outcome)
	return outcome
}

// yield lets the goroutines on the worker's P run. It then posts their replies, which are likely to
// be ready sooner than a sleep would have ended.
func (r *Reactor) yield() {
	r.flush()
	r.watchForStarvation()
	runtime.Gosched()
	r.periodic.lastYield = r.now()
	r.noteOtherSenders()
	r.flush()
}

// pending reports whether work is waiting that no descriptor will announce.
func (r *Reactor) pending() bool { return r.hasQueued() || r.Scheduler.Pending() }

// shouldSpin decides whether a worker that is out of work polls again, rather than sleeping.
func (r *Reactor) shouldSpin(handedOff bool) bool {
	if r.idle.spin.limit == Forever {
		return true
	}
	if r.idle.othersNeedThread(handedOff) || r.Queues.Armed() {
		return false
	}
	return r.idle.spin.allows(r.Traffic.MessagesIn + r.idle.streamedPasses)
}

// pauseSpin follows a spin's pass that has found nothing, and begins the spin if need be. It may
// let other threads run, because the peer, or the kernel's thread for the device, may be waiting
// for this very CPU. It returns the time afterwards.
func (r *Reactor) pauseSpin(spin *boundedWait) (now time.Duration) {
	r.flush()
	now = r.now()
	if !spin.active {
		spin.begin(now)
	}
	if r.idle.cpu.shouldOffer(spin.began, now) {
		began := now
		sys.YieldCPU()
		now = r.now()
		r.idle.cpu.noteOffer(began, now)
	}
	spin.failIfExpired(now)
	return now
}

// doPeriodicWork does what a sleep would otherwise have done: it publishes the counters, gives up
// the P, and serves the descriptors, each if it is due.
func (r *Reactor) doPeriodicWork(now time.Duration, polled int) {
	periodic := &r.periodic
	periodic.sinceClock = 0
	r.publishTraffic()
	r.yieldIfDue(now)
	if now-periodic.lastEpoll < epollEvery+time.Duration(polled)*epollDelay {
		return
	}
	periodic.lastEpoll = now
	periodic.epolls++
	r.flush()
	if polled == 0 && periodic.epolls%yieldEvery == 0 {
		r.yield()
	}
	if polled == 0 && r.idle.spin.limit == Forever {
		// Without this, any other thread that lands on this CPU, even one of the runtime's, would
		// wait for a whole time slice.
		sys.YieldCPU()
	}
	r.serve(r.sleeper.set.Poll())
	if periodic.epolls >= unwatchAfter && r.sleeper.parks() {
		r.Queues.UnwatchChannels()
	}
}

// yieldIfDue keeps the runtime from taking the worker's P by force.
func (r *Reactor) yieldIfDue(now time.Duration) {
	ran := now - r.periodic.lastYield
	switch {
	case ran > 2*timeSlice:
		// The runtime has taken the P in the meantime, which counts as a yield.
		r.periodic.lastYield = now
	case ran >= longestRun:
		r.yield()
	}
}
