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

// This file makes and ends an endpoint's address handles, and keeps the datagrams that wait for one.
// But for newHandle and closeHandle, it runs on the reactor.

const (
	// handleLife bounds the age of a peer's address handle. A NIC fixes the peer's MAC address
	// in it, so an old one misses a fail-over, or an address that has passed to another machine.
	handleLife = 30 * time.Second
	// handlePatience is how long the making of a handle may take before its peer counts as silent.
	handlePatience = 200 * time.Millisecond
	// The datagrams of all silent peers together may take this many times the high-water mark.
	silentCapFactor = 4
)

var errSilentPeer = fmt.Errorf("the peer's host does not answer, and as many datagrams as may wait for it already do: %w", syscall.EHOSTUNREACH)

// parking is the datagrams that wait for one handle.
type parking struct {
	path      verbs.AHAttr
	datagrams []outgoing
	// Once the peer counts as silent, its datagrams are charged to bytes and not to the send queue. So other peers keep their room.
	silent bool
	bytes  int
}

// findHandleLocked reports false if o must wait until a handle is no longer in use.
func (e *Endpoint) findHandleLocked(o *outgoing) bool {
	q, path := &e.outbox, &o.to.Path
	o.handle = q.handles.Use(path)
	if o.handle != nil {
		return true
	}
	// The making is the entry's first user, since the entry must outlast it even if no datagram does.
	entry, evicted := q.handles.Add(*path)
	if entry == nil {
		return false
	}
	o.handle = q.handles.Use(path)
	e.makeHandleLocked(entry, *path, evicted)
	return true
}

func (e *Endpoint) makeHandleLocked(entry *ahcache.Entry, path verbs.AHAttr, evicted *verbs.AH) {
	p := &parking{path: path}
	e.outbox.parked[entry] = p
	if _, wasSilent := e.outbox.silentPaths[path]; wasSilent {
		e.setAsideLocked(p)
	}
	var made *verbs.AH
	e.runOnLane(e.reactor.Lanes.Blocking, func() (err error) {
		if evicted != nil {
			e.closeHandle(evicted)
		}
		// No host has to answer for a group.
		if !path.DestGID.IsMulticast() {
			defer e.reactor.After(handlePatience, func() { e.handleOverdue(entry) }).Stop()
		}
		if !e.isDoomed() {
			made, err = e.newHandle(path)
		}
		return err
	}, func(err error) { e.handleMade(entry, made, err) })
}

// newHandle makes the address handle for a Peer's path, as the port is now. It may block for seconds.
func (e *Endpoint) newHandle(path verbs.AHAttr) (*verbs.AH, error) {
	table, err := e.currentPort()
	if err != nil {
		return nil, err
	}
	// A NIC would take the datagrams of a link that is down, and report them as sent.
	if table.State < verbs.PortActive || e.port.interfaceDown.Load() {
		return nil, fmt.Errorf("the link of %s on %s is down; see `ip link`: %w", e.local.Addr(), e.device.Verbs, syscall.ENETDOWN)
	}
	if path.Global {
		if path.SourceGIDIndex, err = table.Row(path.SourceGIDIndex); err != nil {
			return nil, err
		}
	}
	if route := e.port.route.Load(); route != nil {
		path.TrafficClass, path.ServiceLevel = cmp.Or(path.TrafficClass, route.TrafficClass), cmp.Or(path.ServiceLevel, route.ServiceLevel)
	}
	return e.device.PD.NewAH(path)
}

func (e *Endpoint) closeHandle(ah *verbs.AH) {
	if err := ah.Close(); err != nil {
		e.reactor.Log.Warn("could not destroy an address handle", zap.Stringer("actor", e), zap.Error(err))
	}
}

// parkLocked keeps o until its handle has been made, or fails it if too much waits for a silent peer.
func (e *Endpoint) parkLocked(p *parking, o *outgoing) {
	q := &e.outbox
	if p.silent {
		if p.bytes >= e.settings.HighWater || q.silentBytes >= silentCapFactor*e.settings.HighWater {
			e.settleLocked(o, errSilentPeer)
			return
		}
		e.room.Refund(o.claim)
		p.bytes += o.claim.Cost()
		q.silentBytes += o.claim.Cost()
	}
	p.datagrams = append(p.datagrams, *o)
}

func (e *Endpoint) handleOverdue(entry *ahcache.Entry) {
	e.actor.Lock()
	defer e.actor.Unlock()
	if p := e.outbox.parked[entry]; p != nil && !p.silent {
		e.setAsideLocked(p)
		e.afterResultsLocked()
	}
}

// setAsideLocked takes a silent peer out of the limits that all peers share: HighWater and MaxHandles.
func (e *Endpoint) setAsideLocked(p *parking) {
	waiting := p.datagrams
	p.datagrams, p.silent = nil, true
	e.outbox.handles.Pin(p.path)
	for i := range waiting {
		e.parkLocked(p, &waiting[i])
	}
}

// handleMade lets go of the datagrams that were parked. With neither a handle nor an error, the endpoint is stopping and posts none.
func (e *Endpoint) handleMade(entry *ahcache.Entry, made *verbs.AH, err error) {
	e.actor.Lock()
	defer e.actor.Unlock()
	q := &e.outbox
	p := q.parked[entry]
	delete(q.parked, entry)
	entry.AH = made
	if made != nil {
		q.handlesMade++
		e.ageHandles()
	}
	q.silentBytes -= p.bytes
	for i := range p.datagrams {
		o := &p.datagrams[i]
		if p.silent {
			e.room.Charge(o.claim)
		}
		if err != nil {
			e.settleLocked(o, err)
		} else {
			q.ready.Push(*o)
		}
	}
	q.handles.Release(entry)
	if p.silent {
		q.handles.Unpin(p.path)
		e.rememberSilenceLocked(p.path, err != nil)
	}
	e.afterResultsLocked()
}

// rememberSilenceLocked spares the next try for a silent peer the wait for handlePatience.
func (e *Endpoint) rememberSilenceLocked(path verbs.AHAttr, stillSilent bool) {
	paths := e.outbox.silentPaths
	delete(paths, path)
	if !stillSilent {
		return
	}
	if len(paths) >= e.settings.MaxHandles {
		clear(paths)
	}
	paths[path] = struct{}{}
}

// watchFullQueueLocked expires the peers' handles if the device's send queue is full and stands still. Soft-RoCE stops
// a whole QP while its packets wait for a host that has gone silent, and only a new handle finds out which host that is.
func (e *Endpoint) watchFullQueueLocked() {
	q := &e.outbox
	if q.next() == nil || e.link.Room() || e.port.standstill.isSet() {
		return
	}
	sent := q.sent
	e.port.standstill.set(e.reactor, handlePatience, func() {
		e.actor.Lock()
		defer e.actor.Unlock()
		if q.sent == sent {
			q.handles.ExpireUnpinned()
			q.releaseExpiredHandles()
		}
		e.afterResultsLocked()
	})
}

// ageHandles starts the clock on the endpoint's handles, unless it is running.
func (e *Endpoint) ageHandles() {
	if p := &e.port; !p.expiry.isSet() && !e.life.HasStopped() {
		p.expiry.set(e.reactor, cmp.Or(p.handleLife, handleLife), func() { e.expireHandles(e.outbox.handles.ExpireUnpinned) })
	}
}

// expireHandles calls expire, a method of the cache, after which later datagrams get new handles.
func (e *Endpoint) expireHandles(expire func()) {
	e.port.expiry.stop()
	e.actor.Lock()
	defer e.actor.Unlock()
	if !e.life.HasStopped() {
		expire()
		e.afterResultsLocked()
	}
}

// closeExpiredLocked destroys the expired handles that no send uses. The teardown sees to those of an endpoint that is stopping.
func (e *Endpoint) closeExpiredLocked() {
	if e.life.HasStopped() {
		return
	}
	if expired := e.outbox.handles.TakeExpired(); expired != nil {
		e.runOnLane(e.reactor.Lanes.Teardown, func() error {
			for _, ah := range expired {
				e.closeHandle(ah)
			}
			return nil
		}, func(error) {})
	}
}
