package qpactor

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/netif"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/gidtable"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file keeps an endpoint in step with a network that changes under it.

// addressSearch is how often an endpoint whose address has gone looks for it on other devices, whose events it does not get.
const addressSearch = time.Second

// endpointPort is what an endpoint knows of its port.
type endpointPort struct {
	// table is nil until the endpoint has its device.
	table atomic.Pointer[gidtable.Table]
	// stale is set from a sign of change until the next query begins. querying is held across that.
	stale    atomic.Bool
	querying sync.Mutex
	// route is the latest path that the CM gave, which has the administrator's default priority.
	route atomic.Pointer[verbs.AHAttr]
	// mtu follows the port's, up to the size of a receive. Soft-RoCE drops a larger datagram, and reports it as sent.
	mtu atomic.Int32
	// relinked is set for good once the address has left the interface that the endpoint's id is bound to.
	relinked, interfaceDown atomic.Bool
	// unfollow ends the news of that interface. A step of the opening may set it.
	unfollow func()
	// The actor's lock guards reply.
	reply replyPath

	// These belong to the reactor. expiry runs while there are handles, standstill while the
	// device's send queue is full, and search while the endpoint's address is away.
	handleLife                 time.Duration
	expiry, standstill, search alarm
	hadAddress, away           bool
}

// currentPort queries the port if it may have changed. It may block.
func (e *Endpoint) currentPort() (*gidtable.Table, error) {
	p := &e.port
	p.querying.Lock()
	defer p.querying.Unlock()
	if p.stale.Swap(false) || p.table.Load() == nil {
		info, err := e.device.Verbs.Port(e.portNumber)
		if err != nil {
			p.stale.Store(true)
			return nil, err
		}
		p.table.Store(p.table.Load().Next(info))
	}
	return p.table.Load(), nil
}

// refreshPort has the port queried again. Any goroutine may call it.
func (e *Endpoint) refreshPort() {
	if !e.port.stale.Swap(true) {
		e.reactor.Post(e.reviewPort)
	}
}

// portChanged takes a port event or a bond's fail-over. Reactor only.
func (e *Endpoint) portChanged() {
	e.port.stale.Store(true)
	// An endpoint that is still opening has no handles, and looks at the flag when it has opened.
	if e.life.IsOpen() {
		e.expireHandles(e.outbox.handles.ExpireAll)
		e.reviewPort()
	}
}

// followInterface asks for news of the endpoint's interface, of which a port event says too little. It may block.
func (e *Endpoint) followInterface() {
	addr := e.local.Addr()
	if addr.IsLoopback() {
		return
	}
	var err error
	e.port.unfollow, err = netif.Follow(e.namespace, addr, func(change netif.Change) {
		e.reactor.Post(func() { e.interfaceChanged(change) })
	})
	if err != nil {
		e.reactor.Log.Warn("an endpoint will not notice if its interface is replaced", zap.Stringer("address", addr), zap.Error(err))
	}
}

// interfaceChanged runs on the reactor.
func (e *Endpoint) interfaceChanged(change netif.Change) {
	if e.life.HasStopped() {
		return
	}
	if change.Left && e.local.Addr().Zone() != "" {
		e.stop(fmt.Errorf("the interface of its link-local address was deleted; open a new endpoint: %w", syscall.EADDRNOTAVAIL))
		return
	}
	if change.Left || change.Arrived {
		e.port.relinked.Store(true)
	}
	e.port.interfaceDown.Store(change.Down)
	e.portChanged()
	if change.Left {
		e.loseGroups(fmt.Errorf("the interface that had %s has been deleted, or another has that address now: %w", e.local.Addr(), syscall.ENETRESET))
	}
	if change.Usable {
		e.rejoinNow()
	}
}

// reviewPort ends the endpoint if its address has passed to another port, where its QP cannot follow. Reactor only.
func (e *Endpoint) reviewPort() {
	p, addr, away := &e.port, e.local.Addr(), false
	e.runOnLane(e.reactor.Lanes.Setup, func() error {
		// A port that cannot be queried is going with its device, which has its own event.
		table, err := e.currentPort()
		if away = err == nil && p.hadAddress && !hasAddress(&table.PortInfo, addr); !away {
			return nil
		}
		for device, port := range activePorts(e.reactor.Provider) {
			if hasAddress(&port, addr) && (device != e.device.Verbs || port.Number != e.portNumber) {
				return fmt.Errorf("its address has moved from %s to port %d of %s; open a new endpoint: %w",
					e.device.Verbs, port.Number, device, syscall.EADDRNOTAVAIL)
			}
		}
		return nil
	}, func(err error) {
		if err != nil {
			e.stop(err)
			return
		}
		p.mtu.Store(int32(min(e.spec.RecvSize, max(p.table.Load().ActiveMTU, 1))))
		if away && !p.away {
			e.reactor.Log.Warn("an endpoint's address has gone from its port; it carries on when that is back", zap.Stringer("actor", e))
		}
		if p.away = away; away && !e.life.HasStopped() {
			p.search.set(e.reactor, addressSearch, e.refreshPort)
		}
	})
}

func hasAddress(port *verbs.PortInfo, addr netip.Addr) bool {
	return slices.ContainsFunc(port.Addrs, func(a netip.Addr) bool { return a.WithZone("") == addr.WithZone("") })
}
