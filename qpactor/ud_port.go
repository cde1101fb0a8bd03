package qpactor

import (
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/netif"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/gidtable"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file keeps an endpoint up to date with its port and its network interface, whose state,
// addresses and MTU can all change while it is open.

// An endpoint gets no events from other devices. So while its address is missing from its own port,
// it looks for the address on the other ports this often.
const addressSearchInterval = time.Second

// endpointPort is what an endpoint knows about its port.
type endpointPort struct {
	// table is the result of the latest query. It is nil until the endpoint has its device.
	table atomic.Pointer[gidtable.Table]
	// stale is set from when the port may have changed until the next query begins.
	stale atomic.Bool
	// queryMu is held during a query.
	queryMu sync.Mutex
	// route is the latest path that the CM gave. It has the administrator's default priority.
	route atomic.Pointer[verbs.AHAttr]
	// mtu follows the port's active MTU, up to the size of a receive. Sends must be checked against
	// it, because Soft-RoCE drops a larger datagram and reports it as sent.
	mtu atomic.Int32

	// interfaceReplaced is set once the address has left the interface that the endpoint's id is
	// bound to. It is never cleared.
	interfaceReplaced atomic.Bool
	interfaceDown     atomic.Bool
	// stopFollowing ends the calls of interfaceChanged. A step of the opening may set it.
	stopFollowing func()

	// The actor's lock guards replyPath.
	replyPath replyPathCache

	// These fields belong to the reactor. hadAddress says that the port listed the endpoint's
	// address when the endpoint opened. addressIsMissing says that it no longer does, and
	// addressSearch is then set.
	addressSearch    alarm
	hadAddress       bool
	addressIsMissing bool
}

// currentPort returns the port's state, and queries the device first if that may have changed. It
// may block.
func (e *Endpoint) currentPort() (*gidtable.Table, error) {
	port := &e.port
	port.queryMu.Lock()
	defer port.queryMu.Unlock()
	wasStale := port.stale.Swap(false)
	table := port.table.Load()
	if table != nil && !wasStale {
		return table, nil
	}
	info, err := e.device.Verbs.Port(e.portNumber)
	if err != nil {
		port.stale.Store(true)
		return nil, err
	}
	table = table.Next(info)
	port.table.Store(table)
	return table, nil
}

// refreshPort has the port queried again, unless that is already due. Any goroutine may call it.
func (e *Endpoint) refreshPort() {
	wasStale := e.port.stale.Swap(true)
	if !wasStale {
		e.reactor.Post(e.reviewPort)
	}
}

// portChanged takes a port event, a bond's fail-over or a change of the interface. Reactor only.
func (e *Endpoint) portChanged() {
	e.port.stale.Store(true)
	// An endpoint that is still opening has no handles, and looks at stale once it has opened.
	if e.life.IsOpen() {
		e.expireHandles(e.outbox.handles.ExpireAll)
		e.reviewPort()
	}
}

// reviewPort queries the port on a lane, and acts on what has changed. It stops the endpoint if its
// address has moved to another port, where the QP cannot follow. Reactor only.
func (e *Endpoint) reviewPort() {
	var addressIsMissing bool
	query := func() error {
		// A port that cannot be queried is going away with its device, which has an event of its
		// own.
		table, err := e.currentPort()
		addressIsMissing = err == nil && e.port.hadAddress && !hasAddress(&table.PortInfo, e.local.Addr())
		if !addressIsMissing {
			return nil
		}
		return e.checkAddressHasNotMoved()
	}
	e.runOnLane(e.reactor.Lanes.Setup, query, func(err error) {
		if err != nil {
			e.stop(err)
			return
		}
		activeMTU := max(e.port.table.Load().ActiveMTU, 1)
		e.port.mtu.Store(int32(min(activeMTU, e.spec.RecvSize)))
		e.setAddressMissing(addressIsMissing)
	})
}

// checkAddressHasNotMoved fails if another port has the endpoint's address. It may block.
func (e *Endpoint) checkAddressHasNotMoved() error {
	for device, port := range activePorts(e.reactor.Provider) {
		isOwnPort := device == e.device.Verbs && port.Number == e.portNumber
		if !isOwnPort && hasAddress(&port, e.local.Addr()) {
			return fmt.Errorf("its address has moved from %s to port %d of %s; open a new endpoint: %w",
				e.device.Verbs, port.Number, device, syscall.EADDRNOTAVAIL)
		}
	}
	return nil
}

// setAddressMissing notes whether the endpoint's address is missing from every port. If it is, the
// search for it goes on. Reactor only.
func (e *Endpoint) setAddressMissing(isMissing bool) {
	if isMissing && !e.port.addressIsMissing {
		e.reactor.Log.Warn("an endpoint's address has gone from its port; it carries on when that is back",
			zap.Stringer("actor", e))
	}
	e.port.addressIsMissing = isMissing
	if isMissing && !e.life.HasStopped() {
		e.port.addressSearch.set(e.reactor, addressSearchInterval, e.refreshPort)
	}
}

// followInterface subscribes to changes of the endpoint's network interface, about which port
// events say too little. It may block.
func (e *Endpoint) followInterface() {
	addr := e.local.Addr()
	if addr.IsLoopback() {
		return
	}
	stop, err := netif.Follow(e.namespace, addr, func(change netif.Change) {
		e.reactor.Post(func() { e.interfaceChanged(change) })
	})
	if err != nil {
		e.reactor.Log.Warn("an endpoint will not notice if its interface is replaced",
			zap.Stringer("address", addr), zap.Error(err))
		return
	}
	e.port.stopFollowing = stop
}

// interfaceChanged acts on a change of the interface that has the endpoint's address. Reactor only.
func (e *Endpoint) interfaceChanged(change netif.Change) {
	if e.life.HasStopped() {
		return
	}
	addr := e.local.Addr()
	if change.Left && addr.Zone() != "" {
		e.stop(fmt.Errorf("the interface of its link-local address was deleted; open a new endpoint: %w",
			syscall.EADDRNOTAVAIL))
		return
	}
	if change.Left || change.Arrived {
		e.port.interfaceReplaced.Store(true)
	}
	e.port.interfaceDown.Store(change.Down)
	e.portChanged()
	if change.Left {
		e.loseGroups(fmt.Errorf("the interface that had %s has been deleted, or another has that address now: %w",
			addr, syscall.ENETRESET))
	}
	if change.Usable {
		e.rejoinNow()
	}
}
