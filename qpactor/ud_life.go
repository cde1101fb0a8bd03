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
	e.runStep(e.r.Lanes.Setup, e.fitToDevice, func() { e.startQP(e.announce) })
}

// startQP makes the QP and posts its receives. next follows if the opening can go on.
func (e *Endpoint) startQP(next func()) {
	e.runStep(e.r.Lanes.Setup, func() error { return e.createLink((*endpointEvents)(e)) }, func() {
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
	if e.spec, err = e.set.fitTo(&e.device.Traits, max(port.ActiveMTU, 1), int(e.r.Counters.Endpoints.Load())); err != nil {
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
	e.r.Log.Debug("endpoint opened", zap.Stringer("actor", e))
	e.r.SweepWithin(&e.sweep, e.set.IdleTimeout)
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
		show(&e.core, e.set.OnCMEvent, e, &event)
	}
}

// endpointClocks has the counts of datagrams that have moved and that have their results, and how long each has stood still.
type endpointClocks struct {
	moved, settled uint64
	idle, stalled  time.Duration
}

func (v *endpointEvents) Sweep(elapsed time.Duration) (limit time.Duration) {
	e, t := (*Endpoint)(v), &v.clocks
	e.box.Lock()
	defer e.box.Unlock()
	moved, settled, closing := e.in.messages+e.dropped.Load()+e.out.accepted, e.out.sent+e.out.unsent, e.intent != intentStay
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
	e.box.Lock()
	e.enterLocked(stageDisconnecting)
	handles, joined, reject := e.out.handles.TakeAll(), e.endGroupsLocked(), e.unanswered != nil
	var rejection []byte
	if reject {
		rejection = e.unanswered.rejection()
		e.r.Counters.Refused.Add(1)
	}
	e.box.Unlock()
	closeRest := func() {
		for _, ah := range handles {
			e.closeHandle(ah)
		}
		e.r.CloseID(e.id)
	}
	e.r.Lanes.Teardown.Go(func() {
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
		e.r.Post(func() { e.drain(closeRest, e.reclaim) })
	})
}

// reclaim runs once the QP and the id are gone, and with them the device's hold on any buffer.
func (e *Endpoint) reclaim() {
	e.box.Lock()
	unfinished := e.settleCauseLocked()
	e.failAllLocked(unfinished)
	if e.link != nil {
		e.repostSpentLocked()
		e.link.Reclaim(unfinished, false)
	}
	e.box.Unlock()
	e.finish()
}
