package qpactor

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/gidtable"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file keeps an endpoint in step with a network that changes under it.

const (
	// handleLife bounds the age of an address handle. A NIC fixes the peer's MAC address
	// in it, so an old one misses a fail-over, or an address that has passed to another machine.
	handleLife = 30 * time.Second
	// addressSearch is how often an endpoint whose address has gone looks for it on other devices, whose events it does not get.
	addressSearch = time.Second
)

// endpointPort is what an endpoint knows of its port.
type endpointPort struct {
	// table is nil until the endpoint has its device.
	table atomic.Pointer[gidtable.Table]
	// stale is set from a sign of change until the next query begins. querying is held across that.
	stale    atomic.Bool
	querying sync.Mutex
	// route is the latest path that the CM gave, which has the administrator's default priority.
	route atomic.Pointer[verbs.AHAttr]

	// These belong to the reactor. expiry runs while there are handles, and search while the endpoint's address is away.
	handleLife       time.Duration
	expiry, search   alarm
	hadAddress, away bool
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
		e.r.Post(e.reviewPort)
	}
}

// portChanged takes a port event or a bond's fail-over. Reactor only.
func (e *Endpoint) portChanged() {
	e.port.stale.Store(true)
	// An endpoint that is still opening has no handles, and looks at the flag when it has opened.
	if e.stage == stageOpen {
		e.expireHandles()
		e.reviewPort()
	}
}

// reviewPort ends the endpoint if its address has passed to another port, where its QP cannot follow. Reactor only.
func (e *Endpoint) reviewPort() {
	p, addr, away := &e.port, e.local.Addr(), false
	e.runOnLane(e.r.Lanes.Setup, func() error {
		// A port that cannot be queried is going with its device, which has its own event.
		table, err := e.currentPort()
		if away = err == nil && p.hadAddress && !hasAddress(&table.PortInfo, addr); !away {
			return nil
		}
		for device, port := range activePorts(e.r.Provider) {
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
		if away && !p.away {
			e.r.Log.Warn("an endpoint's address has gone from its port; it carries on when that is back", zap.Stringer("actor", e))
		}
		if p.away = away; away && e.stage < stageStopping {
			p.search.set(e.r, addressSearch, e.refreshPort)
		}
	})
}

func hasAddress(port *verbs.PortInfo, addr netip.Addr) bool {
	return slices.ContainsFunc(port.Addrs, func(a netip.Addr) bool { return a.WithZone("") == addr.WithZone("") })
}

// newHandle makes the address handle for a Peer's path, as the port is now. It may block for seconds.
func (e *Endpoint) newHandle(path verbs.AHAttr) (*verbs.AH, error) {
	table, err := e.currentPort()
	if err == nil && path.Global {
		path.SourceGIDIndex, err = table.Row(path.SourceGIDIndex)
	}
	if err != nil {
		return nil, err
	}
	if route := e.port.route.Load(); route != nil {
		path.TrafficClass, path.ServiceLevel = cmp.Or(path.TrafficClass, route.TrafficClass), cmp.Or(path.ServiceLevel, route.ServiceLevel)
	}
	return e.device.PD.NewAH(path)
}

// ageHandles starts the clock on the endpoint's handles, unless it is running. Reactor only.
func (e *Endpoint) ageHandles() {
	if p := &e.port; !p.expiry.isSet() && e.stage < stageStopping {
		p.expiry.set(e.r, cmp.Or(p.handleLife, handleLife), e.expireHandles)
	}
}

// expireHandles has every later datagram get a new handle. Reactor only.
func (e *Endpoint) expireHandles() {
	e.port.expiry.stop()
	e.box.Lock()
	defer e.box.Unlock()
	if e.stage < stageStopping {
		e.out.handles.Expire()
		e.afterResultsLocked()
	}
}

// closeExpiredLocked destroys the expired handles that no send uses. The teardown sees to those of an endpoint that is stopping.
func (e *Endpoint) closeExpiredLocked() {
	if e.stage >= stageStopping {
		return
	}
	if expired := e.out.handles.TakeExpired(); expired != nil {
		e.runOnLane(e.r.Lanes.Teardown, func() error {
			for _, ah := range expired {
				e.closeHandle(ah)
			}
			return nil
		}, func(error) {})
	}
}
