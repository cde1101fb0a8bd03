package qpactor

import (
	"cmp"
	"fmt"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file makes, expires and destroys an endpoint's address handles. The datagrams that wait for
// a handle are in ud_pending.go. A function that may block runs on a lane, and the others run on
// the reactor.

const (
	// handleLifetime bounds the age of a peer's address handle. A NIC fixes the peer's MAC address
	// in the handle, so an old one misses a fail-over, or an address that has passed to another
	// machine.
	handleLifetime = 30 * time.Second
	// sendStallLimit is how long the device's send queue may stay full without sending anything.
	sendStallLimit = 200 * time.Millisecond
)

// handleTimers is the alarms that expire an endpoint's address handles. It belongs to the reactor.
type handleTimers struct {
	// expiry is set while there are handles, and goes off after lifetime.
	lifetime time.Duration
	expiry   alarm
	// stallCheck is set while the device's send queue is full.
	stallCheck alarm
}

// findHandleLocked gives a datagram the cache's entry for its path. If there is none, it adds one
// and begins to make its handle. It reports false if the datagram must wait, because the cache is
// full of handles that are in use.
func (e *Endpoint) findHandleLocked(d *outgoingDatagram) bool {
	handles := e.outbox.handles
	path := &d.to.Path
	d.handle = handles.Use(path)
	if d.handle != nil {
		return true
	}
	// A new entry has one user, which stands for the step that makes its handle. The entry must
	// outlast that step even if all its datagrams fail first, so the datagram is a second user.
	entry, evicted := handles.Add(*path)
	if entry == nil {
		return false
	}
	d.handle = handles.Use(path)
	e.startMakingHandleLocked(entry, *path, evicted)
	return true
}

// startMakingHandleLocked makes the handle for a new entry, on a lane. That step first destroys
// evicted, which is the handle that the entry has displaced from the cache, or nil.
func (e *Endpoint) startMakingHandleLocked(entry *ahcache.Entry, path verbs.AHAttr, evicted *verbs.AH) {
	e.addPendingLocked(entry, path)
	var made *verbs.AH
	makeHandle := func() (err error) {
		if evicted != nil {
			e.closeHandle(evicted)
		}
		// A group's handle needs no answer from any host, so a group never counts as a silent peer
		// (ud_pending.go).
		if !path.DestGID.IsMulticast() {
			overdue := e.reactor.After(silentPeerDelay, func() { e.handleIsOverdue(entry) })
			defer overdue.Stop()
		}
		if !e.isDoomed() {
			made, err = e.newHandle(path)
		}
		return err
	}
	e.runOnLane(e.reactor.Lanes.Blocking, makeHandle, func(err error) { e.finishMakingHandle(entry, made, err) })
}

// newHandle makes the address handle for a Peer's path, to suit the port's present state. It may
// block for seconds.
func (e *Endpoint) newHandle(path verbs.AHAttr) (*verbs.AH, error) {
	port, err := e.currentPort()
	if err != nil {
		return nil, err
	}
	// A NIC would take the datagrams of a link that is down, and report them as sent.
	if port.State < verbs.PortActive || e.port.interfaceDown.Load() {
		return nil, fmt.Errorf("the link of %s on %s is down; see `ip link`: %w",
			e.local.Addr(), e.device.Verbs, syscall.ENETDOWN)
	}
	if path.Global {
		path.SourceGIDIndex, err = port.DeviceIndex(path.SourceGIDIndex)
		if err != nil {
			return nil, err
		}
	}
	// A path that names no priority gets the administrator's default.
	if route := e.port.route.Load(); route != nil {
		path.TrafficClass = cmp.Or(path.TrafficClass, route.TrafficClass)
		path.ServiceLevel = cmp.Or(path.ServiceLevel, route.ServiceLevel)
	}
	return e.device.PD.NewAH(path)
}

// finishMakingHandle takes the step's result. If that is neither a handle nor an error, the
// endpoint is about to stop. It then posts nothing more, and its teardown fails the datagrams.
func (e *Endpoint) finishMakingHandle(entry *ahcache.Entry, made *verbs.AH, err error) {
	e.actor.Lock()
	defer e.actor.Unlock()
	entry.AH = made
	if made != nil {
		e.outbox.handlesMade++
		e.scheduleHandleExpiry()
	}
	e.endPendingLocked(entry, err)
	e.outboxChangedLocked()
}

// scheduleHandleExpiry makes sure that the peers' handles expire within their lifetime. One alarm
// serves them all, so a handle that is made while it is set expires sooner.
func (e *Endpoint) scheduleHandleExpiry() {
	timers := &e.handleTimers
	if timers.expiry.isSet() || e.life.HasStopped() {
		return
	}
	timers.expiry.set(e.reactor, timers.lifetime, func() { e.expireHandles(e.outbox.handles.ExpireUnpinned) })
}

// expireHandles calls expire, which is the cache's ExpireAll or its ExpireUnpinned. Later datagrams
// then get new handles.
func (e *Endpoint) expireHandles(expire func()) {
	e.handleTimers.expiry.stop()
	e.actor.Lock()
	defer e.actor.Unlock()
	if !e.life.HasStopped() {
		expire()
		e.outboxChangedLocked()
	}
}

// watchForStallLocked expires the peers' handles if the device's send queue is full and then sends
// nothing for sendStallLimit. Soft-RoCE stops a whole QP while its packets wait for a host that has
// gone silent, and only the making of new handles shows which host that is.
func (e *Endpoint) watchForStallLocked() {
	outbox := &e.outbox
	waitsForDevice := outbox.nextQueue() != nil && !e.link.HasRoom()
	if !waitsForDevice || e.handleTimers.stallCheck.isSet() {
		return
	}
	sentBefore := outbox.sent
	e.handleTimers.stallCheck.set(e.reactor, sendStallLimit, func() {
		e.actor.Lock()
		defer e.actor.Unlock()
		if outbox.sent == sentBefore {
			outbox.handles.ExpireUnpinned()
			outbox.releaseExpiredHandles()
		}
		e.outboxChangedLocked()
	})
}

// closeExpiredHandlesLocked destroys, on a lane, the expired handles that no datagram uses. Once
// the endpoint has stopped, it leaves them to the teardown.
func (e *Endpoint) closeExpiredHandlesLocked() {
	if e.life.HasStopped() {
		return
	}
	expired := e.outbox.handles.TakeExpired()
	if expired == nil {
		return
	}
	closeAll := func() error {
		for _, ah := range expired {
			e.closeHandle(ah)
		}
		return nil
	}
	e.runOnLane(e.reactor.Lanes.Teardown, closeAll, func(error) {})
}

// closeHandle destroys an address handle. It may block.
func (e *Endpoint) closeHandle(ah *verbs.AH) {
	if err := ah.Close(); err != nil {
		e.reactor.Log.Warn("could not destroy an address handle", zap.Stringer("actor", e), zap.Error(err))
	}
}
