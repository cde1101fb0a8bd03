package qpactor

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// endpointLife is how far an endpoint has got with opening and closing.
type endpointLife struct {
	// The endpoint's lock guards these.
	opened, owesClose, over bool
	// closing is set by Close, and halted by an abort, after which nothing is sent or delivered.
	closing, halted bool
	cause           error
	// early is the tasks that wait for OnOpen, and unanswered counts the results that are still to be posted.
	early      []func()
	unanswered int
	// reply is the private data for a PerRequest endpoint's peer.
	reply []byte
	// listeners are those from Endpoint.Listen.
	listeners []*Listener

	// These belong to the reactor.
	busy                  int
	owesReply             bool
	tearingDown, enrolled bool
	// requests wait for the endpoint to open.
	requests []*EndpointRequest
	// idle and stalled are the time for which moved and settled have stood still.
	idle, stalled  time.Duration
	moved, settled uint64

	// These never change. ready is closed when the endpoint has opened or never will.
	ready chan struct{}
	// forget tells the listener that made the endpoint that it has ended.
	forget func()
}

// slowly runs a step off the reactor, and then, if all is still well, next on it.
func (e *Endpoint) slowly(l *lane.Lane, step func() error, next func()) {
	(*endpointHost)(e).Slowly(l, func() error {
		if e.isStopping() {
			return nil
		}
		return step()
	}, func(err error) {
		if err != nil || e.isStopping() {
			e.stop(err)
		} else {
			next()
		}
	})
}

func (e *Endpoint) isStopping() bool {
	e.box.Lock()
	defer e.box.Unlock()
	return e.life.halted || e.phase >= draining
}

func (e *Endpoint) stepDone(err error) (goOn bool) {
	e.life.busy--
	if err != nil || e.isStopping() {
		e.stop(err)
		return false
	}
	return true
}

// build opens the endpoint, after first has given its id a device. first may be slow, or nil.
func (e *Endpoint) build(first func() error) {
	if !e.stepDone(nil) {
		return
	}
	e.slowly(e.r.Lanes.Setup, func() error {
		if first != nil {
			if err := first(); err != nil {
				return err
			}
		}
		if err := e.takeDevice(); err != nil {
			return err
		}
		return e.makeLink()
	}, func() {
		if e.startLink() {
			e.open()
		}
	})
}

// takeDevice is slow.
func (e *Endpoint) takeDevice() error {
	d, err := e.r.Device(e.id.Device())
	if err != nil {
		return err
	}
	e.box.Lock()
	e.device, e.local, e.portNumber = d, e.id.LocalAddr(), max(e.id.Port(), 1)
	e.box.Unlock()
	port, err := d.Verbs.Port(e.portNumber)
	if err != nil {
		return err
	}
	e.port.Store(&port)
	if e.spec, err = e.set.shapeOn(&d.Traits, max(port.ActiveMTU, 1)); err != nil {
		return err
	}
	attr, _, err := e.id.QPAttr(verbs.StateInit)
	e.qkey = attr.QKey
	if e.peer.QPNumber != 0 {
		e.peer = e.resolvedPeer(e.peer)
	}
	return err
}

// makeLink is slow.
func (e *Endpoint) makeLink() error {
	link, err := e.device.NewLink(e.id, e.spec, (*endpointReactor)(e))
	e.box.Lock()
	defer e.box.Unlock()
	e.link = link
	return err
}

func (e *Endpoint) startLink() bool {
	if err := e.link.Start(); err != nil {
		e.stop(err)
	}
	return e.phase == connecting
}

func (e *Endpoint) open() {
	e.box.Lock()
	if e.life.halted {
		e.box.Unlock()
		e.stop(nil)
		return
	}
	e.phase = running
	e.life.opened, e.life.owesClose = true, true
	e.box.Post(e.greet)
	e.releaseEarlyTasks()
	e.touch()
	e.box.Unlock()
	e.r.Log.Debug("endpoint opened", zap.Stringer("actor", e))
	e.keepLimit(e.set.IdleTimeout)
	e.endOpening()
}

func (e *Endpoint) endOpening() {
	close(e.life.ready)
	requests := e.life.requests
	e.life.requests = nil
	for _, r := range requests {
		e.consider(r)
	}
}

func (e *Endpoint) greet() {
	e.box.Lock()
	e.in.greeted = true
	e.box.Unlock()
	if e.set.OnOpen != nil {
		e.set.OnOpen(e)
	}
}

func (e *Endpoint) releaseEarlyTasks() {
	for _, task := range e.life.early {
		e.box.Post(task)
	}
	e.life.early = nil
}

func (v *endpointReactor) CMEvent(event cmevents.Event) {
	e := (*Endpoint)(v)
	e.showCMEvent(event)
	if guest := e.guest.Load(); guest != nil && event.Group.IsValid() {
		(*guest).CMEvent(event)
	}
	if event.Type != cmevents.EventDeviceRemoval {
		return
	}
	e.box.Lock()
	d := e.device
	e.box.Unlock()
	e.stop(fmt.Errorf("%v: %w", e.id.Device(), cmevents.ErrDeviceRemoved))
	if d != nil {
		d.Removed()
	}
}

// Close ends the endpoint gracefully, and returns at once; OnClose tells how it
// went. New sends fail, accepted ones still leave, and datagrams that have
// arrived are still delivered. Peers are not told.
func (e *Endpoint) Close() error {
	e.box.Lock()
	defer e.box.Unlock()
	e.closeLocked()
	return nil
}

func (e *Endpoint) closeLocked() {
	if !e.life.closing && e.phase < draining {
		e.life.closing = true
		e.refuseSends()
		e.touch()
	}
}

// Abort ends the endpoint now, as [Conn.Abort] does. Datagrams not yet sent or delivered are dropped and counted.
func (e *Endpoint) Abort(cause error) {
	e.box.Lock()
	defer e.box.Unlock()
	if e.out.refusal == nil || !errors.Is(cause, e.out.refusal) {
		e.abortLocked(abortedBy(cause))
	}
}

func (e *Endpoint) abortLocked(cause error) {
	if e.life.halted || e.life.over {
		return
	}
	e.life.cause, e.life.halted = cmp.Or(e.life.cause, cause), true
	e.refuseSends()
	e.touch()
	if e.deliverable() {
		e.box.Wake()
	}
}

func (e *Endpoint) refuseSends() {
	if e.out.refusal == nil {
		e.out.refusal = e.errorOf("use endpoint at", &closedError{e.life.cause})
		e.out.blocked = false
		e.out.wakeWaiters()
	}
}

func (m *endpointMember) Shutdown() {
	e := (*Endpoint)(m)
	e.box.Lock()
	defer e.box.Unlock()
	if e.life.owesClose {
		e.closeLocked()
	} else {
		e.abortLocked(loop.ErrClosed)
	}
}

func (m *endpointMember) Abort(cause error) {
	m.box.Lock()
	defer m.box.Unlock()
	(*Endpoint)(m).abortLocked(abortedBy(cause))
}

func (e *Endpoint) keepLimit(limit time.Duration) {
	switch {
	case limit == 0:
	case e.life.enrolled:
		e.r.SweepFor(limit)
	default:
		e.life.enrolled = true
		e.r.Enrol((*endpointReactor)(e), limit)
	}
}

func (v *endpointReactor) Sweep(elapsed time.Duration) (limit time.Duration) {
	e, t := (*Endpoint)(v), &v.life
	e.box.Lock()
	defer e.box.Unlock()
	moved, settled := e.in.received+e.in.dropped+e.out.accepted, e.out.sent+e.out.unsent
	idle, stalled := count(&t.idle, moved == t.moved, elapsed), count(&t.stalled, t.closing && settled == t.settled, elapsed)
	t.moved, t.settled = moved, settled
	switch {
	case e.phase != running:
	case t.closing && reactor.Reached(stalled, e.set.CloseTimeout):
		e.abortLocked(errors.Join(fmt.Errorf("%w: the close made no progress for %v (Config.CloseTimeout), and %d datagrams have not left",
			ErrStalled, e.set.CloseTimeout, e.out.outstanding()), e.link.Shortage()))
	case t.closing:
		limit = e.set.CloseTimeout
	case e.set.IdleTimeout > 0 && idle >= e.set.IdleTimeout:
		t.cause = cmp.Or(t.cause, fmt.Errorf("%w for %v (Config.IdleTimeout)", ErrIdle, e.set.IdleTimeout))
		e.closeLocked()
	default:
		limit = e.set.IdleTimeout
	}
	t.enrolled = limit > 0
	return limit
}

// stop begins the teardown. Datagrams that have arrived are still delivered.
func (e *Endpoint) stop(cause error) {
	e.box.Lock()
	was, link := e.phase, e.link
	if was < draining {
		e.phase, e.life.cause = draining, cmp.Or(e.life.cause, cause)
		e.refuseSends()
		for _, ln := range e.life.listeners {
			(*listenerMember)(ln).Abort(&closedError{e.life.cause})
		}
		if e.deliverable() {
			e.box.Wake()
		}
	}
	e.box.Unlock()
	if link != nil {
		link.Stop()
	}
	if was == connecting {
		e.endOpening()
	}
	if e.life.busy == 0 && !e.life.tearingDown {
		e.life.tearingDown = true
		e.tearDown()
	}
}

func (e *Endpoint) tearDown() {
	e.box.Lock()
	handles, refusal, cause := e.out.handles.TakeAll(), e.out.refusal, e.life.cause
	var reply []byte
	if errors.Is(cause, errRejected) {
		reply = e.life.reply
	}
	e.box.Unlock()
	release := func() {}
	if guest := e.guest.Load(); guest != nil {
		release = (*guest).Stopped(refusal)
	}
	reject := e.life.owesReply
	if reject {
		e.r.Counters.Refused.Add(1)
	}
	closeRest := func() {
		for _, ah := range handles {
			e.closeHandle(ah)
		}
		e.r.CloseID(e.id)
	}
	e.r.Lanes.Teardown.Go(func() {
		release()
		// Rejecting and modifying fail only if the peer or the device has already gone.
		if reject {
			_ = e.id.Reject(reply)
		}
		if e.link == nil {
			closeRest()
			e.r.Post(e.finish)
			return
		}
		_ = e.link.QP.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState)
		e.r.Post(func() { e.link.Drain(closeRest, e.finish) })
	})
}

// finish runs once the QP and the id are gone, and with them the device's hold on any buffer.
func (e *Endpoint) finish() {
	e.box.Lock()
	defer e.box.Unlock()
	failure := &closedError{e.life.cause}
	e.failAll(failure)
	if e.link != nil {
		e.repostSpent()
		e.link.Reclaim(failure, false)
	}
	if e.device != nil {
		e.device.Release()
	}
	e.phase = destroyed
	if e.life.owesClose {
		e.releaseEarlyTasks()
	} else if e.life.early = nil; !e.life.owesReply && e.in.arrivals.Len() == 0 {
		// Nobody has seen an endpoint that failed to open, so it needs no worker to end.
		e.box.Seal()
		e.life.over = true
		e.leave()
		return
	}
	e.box.Wake()
}

// sayGoodbye runs OnClose. It is called, and returns, with the lock held.
func (e *Endpoint) sayGoodbye() {
	e.life.over = true
	e.timers.StopAll()
	e.in.arrivals.Trim()
	cause, owed := e.life.cause, e.life.owesClose
	e.box.Unlock()
	func() {
		defer e.leave()
		if !owed {
			return
		}
		level := zap.WarnLevel
		if ending := endingOf(cause); ending == reactor.EndClean || ending == reactor.EndIdle || ending == reactor.EndAborted {
			level = zap.DebugLevel
		}
		e.r.Log.Log(level, "endpoint closed", zap.Stringer("actor", e), zap.Error(cause))
		if cause != nil {
			cause = e.errorOf("endpoint at", cause)
		}
		if e.set.OnClose != nil {
			e.set.OnClose(e, cause)
		}
	}()
	e.box.Lock()
}

func (e *Endpoint) leave() {
	if e.life.forget != nil {
		e.r.Post(e.life.forget)
	}
	e.r.Counters.Endpoints.Add(-1)
	e.r.Leave((*endpointMember)(e))
}
