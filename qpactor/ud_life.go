package qpactor

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file is an endpoint's part of the life cycle. It runs on the reactor, or in its steps.

// build opens the endpoint, after bind, which may block or be nil, has given its id a device.
func (e *Endpoint) build(bind func() error) {
	if !e.stepDone(nil) {
		return
	}
	e.runStep(e.r.Lanes.Setup, func() error {
		if bind != nil {
			if err := bind(); err != nil {
				return err
			}
		}
		if err := e.fitToDevice(); err != nil {
			return err
		}
		return e.createQP()
	}, func() {
		if e.startLink() {
			e.announce()
		}
	})
}

// fitToDevice opens the id's device, and sizes the queues for its port. It may block.
func (e *Endpoint) fitToDevice() error {
	if err := e.acquireDevice(); err != nil {
		return err
	}
	e.portNumber = max(e.id.Port(), 1)
	port, err := e.currentPort()
	if err != nil {
		return err
	}
	e.port.hadAddress = hasAddress(&port.PortInfo, e.local.Addr())
	if e.spec, err = e.set.fitTo(&e.device.Traits, max(port.ActiveMTU, 1)); err != nil {
		return err
	}
	attr, _, err := e.id.QPAttr(verbs.StateInit)
	e.qkey = attr.QKey
	if e.peer.QPNumber != 0 {
		e.peer = e.resolvedPeer(e.peer)
	}
	return err
}

func (e *Endpoint) createQP() error { return e.createLink((*endpointEvents)(e)) }

func (e *Endpoint) announce() {
	if !e.open() {
		e.stop(nil)
		return
	}
	e.r.Log.Debug("endpoint opened", zap.Stringer("actor", e))
	e.r.SweepWithin(&e.sweep, e.set.IdleTimeout)
	if e.port.stale.Load() {
		e.reviewPort()
	}
	e.answerWaiting()
}

// answerWaiting serves all who wait for the endpoint to open, once it has or never will.
func (e *Endpoint) answerWaiting() {
	e.endOpening()
	requests := e.requests
	e.requests = nil
	for _, r := range requests {
		e.consider(r)
	}
}

func (v *endpointEvents) CMEvent(event cmevents.Event) {
	e := (*Endpoint)(v)
	e.showCMEvent(event)
	if event.Group.IsValid() {
		e.groupEvent(event)
	}
	if event.Type == cmevents.EventDeviceRemoval {
		e.deviceRemoved()
	}
	if event.Type == cmevents.EventAddrChange {
		e.portChanged()
	}
}

func (e *Endpoint) showCMEvent(event cmevents.Event) { show(&e.core, e.set.OnCMEvent, e, &event) }

// endpointClocks has the counts of datagrams that have moved and that have their results, and how long each has stood still.
type endpointClocks struct {
	moved, settled uint64
	idle, stalled  time.Duration
}

func (v *endpointEvents) Sweep(elapsed time.Duration) (limit time.Duration) {
	e, t := (*Endpoint)(v), &v.clocks
	e.box.Lock()
	defer e.box.Unlock()
	moved, settled, closing := e.in.messages+e.dropped+e.out.accepted, e.out.sent+e.out.unsent, e.intent != intentStay
	idle, stalled := count(&t.idle, moved == t.moved, elapsed), count(&t.stalled, closing && settled == t.settled, elapsed)
	t.moved, t.settled = moved, settled
	switch {
	case e.stage != stageOpen:
	case closing && reactor.Reached(stalled, e.set.CloseTimeout):
		e.abortLocked(errors.Join(fmt.Errorf("%w: the close made no progress for %v (Config.CloseTimeout), and %d datagrams have not left",
			ErrStalled, e.set.CloseTimeout, e.out.outstanding()), e.link.Shortage()))
	case closing:
		return e.set.CloseTimeout
	case e.set.IdleTimeout > 0 && idle >= e.set.IdleTimeout:
		e.setCauseLocked(fmt.Errorf("%w for %v (Config.IdleTimeout)", ErrIdle, e.set.IdleTimeout))
		e.askLocked(intentClose, nil)
	default:
		return e.set.IdleTimeout
	}
	return 0
}

func (e *Endpoint) stopping() {
	e.box.Lock()
	link := e.link
	for _, ln := range e.listeners {
		(*listenerMember)(ln).Abort(&closedError{e.life.cause})
	}
	e.box.Unlock()
	if link != nil {
		link.Stop()
	}
	stopTimer(&e.port.expiry)
	stopTimer(&e.port.search)
	if e.server != nil {
		e.server.forget(e)
	}
	e.answerWaiting()
}

func (e *Endpoint) continueTeardown() {
	if e.stage != stageStopping {
		return
	}
	e.box.Lock()
	e.enterLocked(stageDisconnecting)
	handles, joined, rejection := e.out.handles.TakeAll(), e.endGroupsLocked(), e.rejection
	e.box.Unlock()
	reject := e.owesAnswer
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
		for _, group := range joined {
			e.leaveGroup(group)
		}
		// Rejecting and modifying fail only if the peer or the device has already gone.
		if reject {
			_ = e.id.Reject(rejection)
		}
		if e.link != nil {
			_ = e.link.QP.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState)
		}
		e.r.Post(func() { e.drain(closeRest, e.reclaim) })
	})
}

// reclaim runs once the QP and the id are gone, and with them the device's hold on any buffer.
func (e *Endpoint) reclaim() {
	e.box.Lock()
	unfinished := e.settleCauseLocked(nil)
	e.failAllLocked(unfinished)
	if e.link != nil {
		e.repostSpentLocked()
		e.link.Reclaim(unfinished, false)
	}
	e.box.Unlock()
	e.finish()
}
