package qpactor

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file is an endpoint's part of the life cycle. It runs on the reactor, or in its steps.

// build opens an endpoint whose id has its device.
func (e *Endpoint) build() {
	e.runStep(e.reactor.Lanes.Setup, e.fitToDevice, func() { e.startQP(e.announce) })
}

// startQP makes the QP and posts its receives. next follows if the opening can go on.
func (e *Endpoint) startQP(next func()) {
	e.runStep(e.reactor.Lanes.Setup, func() error { return e.createLink((*endpointEvents)(e)) }, func() {
		e.link.KeepDatagrams(e.countDropped)
		if e.startLink() {
			next()
		}
	})
}

// fitToDevice opens the id's device, and sizes the queues for its port. It may block.
func (e *Endpoint) fitToDevice() error {
	if err := e.acquireDevice(); err != nil {
		return err
	}
	e.portNumber = max(e.id.Port(), 1)
	e.followInterface()
	port, err := e.currentPort()
	if err != nil {
		return err
	}
	e.port.hadAddress = hasAddress(&port.PortInfo, e.local.Addr())
	if port.State < verbs.PortActive {
		// The endpoint hears no port event until it has its QP.
		e.port.stale.Store(true)
	}
	if e.spec, err = e.settings.fitTo(&e.device.Traits, max(port.ActiveMTU, 1), int(e.reactor.Counters.Endpoints.Load())); err != nil {
		return err
	}
	e.port.mtu.Store(int32(e.spec.RecvSize))
	attr, _, err := e.id.QPAttr(verbs.StateInit)
	e.qkey = attr.QKey
	if e.peer.QPNumber != 0 {
		e.peer = e.resolvedPeer(e.peer)
	}
	return err
}

func (e *Endpoint) announce() {
	if !e.open() {
		e.stop(nil)
		return
	}
	e.reactor.Log.Debug("endpoint opened", zap.Stringer("actor", e))
	e.reactor.SweepWithin(&e.sweep, e.settings.IdleTimeout)
	if e.port.stale.Load() {
		e.reviewPort()
	}
	e.opening.resume()
}

func (v *endpointEvents) CMEvent(event cmevents.Event) {
	e := (*Endpoint)(v)
	e.showCMEvents(event)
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

func (e *Endpoint) showCMEvents(events ...cmevents.Event) {
	for _, event := range events {
		show(&e.core, e.settings.OnCMEvent, e, &event)
	}
}

// endpointClocks has the counts of datagrams that have moved and that have their results, and how long each has stood still.
type endpointClocks struct {
	moved, settled uint64
	idle, stalled  time.Duration
}

func (v *endpointEvents) Sweep(elapsed time.Duration) (limit time.Duration) {
	e, t := (*Endpoint)(v), &v.clocks
	e.actor.Lock()
	defer e.actor.Unlock()
	moved, settled, closing := e.inbox.messages+e.dropped.Load()+e.outbox.accepted, e.outbox.sent+e.outbox.unsent, e.intent != intentStay
	idle, stalled := count(&t.idle, moved == t.moved, elapsed), count(&t.stalled, closing && settled == t.settled, elapsed)
	t.moved, t.settled = moved, settled
	switch {
	case e.stage != stageOpen:
	case closing && reactor.Reached(stalled, e.settings.CloseTimeout):
		e.abortLocked(errors.Join(fmt.Errorf("%w: the close made no progress for %v (Config.CloseTimeout), and %d datagrams have not left",
			ErrStalled, e.settings.CloseTimeout, e.outbox.outstanding()), e.link.Shortage()))
	case closing:
		return e.settings.CloseTimeout
	case e.settings.IdleTimeout > 0 && idle >= e.settings.IdleTimeout:
		e.setCauseLocked(fmt.Errorf("%w for %v (Config.IdleTimeout)", ErrIdle, e.settings.IdleTimeout))
		e.askLocked(intentClose, nil)
	default:
		return e.settings.IdleTimeout
	}
	return 0
}

func (e *Endpoint) stopping() {
	e.actor.Lock()
	link := e.link
	for _, ln := range e.listeners {
		(*listenerMember)(ln).Abort(&closedError{e.life.cause})
	}
	e.actor.Unlock()
	if link != nil {
		link.Stop()
	}
	e.port.expiry.stop()
	e.port.search.stop()
	e.port.standstill.stop()
	if e.listener != nil {
		maps.DeleteFunc(e.listener.shared, func(_ netip.Addr, other *Endpoint) bool { return other == e })
	}
}

func (e *Endpoint) continueTeardown() {
	if e.stage != stageStopping {
		return
	}
	if e.port.unfollow != nil {
		e.port.unfollow()
	}
	e.actor.Lock()
	e.enterLocked(stageDisconnecting)
	handles, joined, reject := e.outbox.handles.TakeAll(), e.endGroupsLocked(), e.unanswered != nil
	var rejection []byte
	if reject {
		rejection = e.unanswered.rejection()
		e.reactor.Counters.Refused.Add(1)
	}
	e.actor.Unlock()
	closeRest := func() {
		for _, ah := range handles {
			e.closeHandle(ah)
		}
		e.reactor.CloseID(e.id)
	}
	e.reactor.Lanes.Teardown.Go(func() {
		for _, seat := range joined {
			e.leaveGroup(seat)
		}
		// Rejecting and modifying fail only if the peer or the device has already gone.
		if reject {
			_ = e.id.Reject(rejection)
		}
		if e.link != nil {
			_ = e.link.QP.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState)
		}
		e.reactor.Post(func() { e.drain(closeRest, e.reclaim) })
	})
}

// reclaim runs once the QP and the id are gone, and with them the device's hold on any buffer.
func (e *Endpoint) reclaim() {
	e.actor.Lock()
	unfinished := e.settleCauseLocked()
	e.failAllLocked(unfinished)
	if e.link != nil {
		e.repostSpentLocked()
		e.link.Reclaim(unfinished, false)
	}
	e.actor.Unlock()
	e.finish()
}
