package faulty

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type id struct {
	object
	inner      provider.ID
	tied       atomic.Pointer[device]
	qp         atomic.Pointer[qp]
	unaccepted atomic.Bool

	// The routing lock guards these.
	channel *channel
	held    []provider.Event

	joining sync.Mutex
	// groups is false for a membership that was lost and has yet to be left.
	groups map[netip.Addr]bool
}

// tie returns the id's device, or nil. It stays that one when the device is added again.
func (i *id) tie() *device {
	if i.tied.Load() == nil {
		if inner := i.inner.Route().Device; inner != nil {
			i.tied.CompareAndSwap(nil, i.p.deviceFor(inner))
		}
	}
	return i.tied.Load()
}

func (i *id) check(call Call) error {
	if i.tie().gone() {
		return syscall.ENODEV
	}
	return i.p.fault(call)
}

func (i *id) do(call Call, inner func() error) error {
	if err := i.check(call); err != nil {
		return err
	}
	return inner()
}

func (i *id) Bind(addr netip.AddrPort) error {
	err := i.do(Bind, func() error { return i.inner.Bind(addr) })
	if err == nil && i.tie().gone() {
		return syscall.ENODEV
	}
	return err
}

func (i *id) Listen(backlog int) error {
	return i.do(Listen, func() error { return i.inner.Listen(backlog) })
}

func (i *id) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	return i.do(ResolveAddr, func() error { return i.inner.ResolveAddr(src, dst, timeout) })
}

func (i *id) ResolveRoute(timeout time.Duration) error {
	return i.do(ResolveRoute, func() error { return i.inner.ResolveRoute(timeout) })
}

func (i *id) NewQP(on provider.PD, config provider.QPConfig) (provider.QP, error) {
	owner, ok := on.(*pd)
	if d := i.tie(); !ok || d != nil && d != owner.device {
		return nil, syscall.EINVAL
	}
	q, err := owner.newQP(config, func(config provider.QPConfig) (provider.QP, error) { return i.inner.NewQP(owner.inner, config) })
	if err != nil {
		return nil, err
	}
	i.qp.Store(q)
	return q, nil
}

func (i *id) restrict(param provider.ConnParam) provider.ConnParam {
	if i.p.config.Without.Has(provider.CapWaitsForReceive) {
		param.RNRRetryCount = 0
	}
	return param
}

func (i *id) Connect(param provider.ConnParam) error {
	return i.do(Connect, func() error { return i.inner.Connect(i.restrict(param)) })
}

func (i *id) Accept(param provider.ConnParam) error {
	// In this order a removal either is reported or fails the call.
	i.unaccepted.Store(false)
	return i.do(Accept, func() error { return i.inner.Accept(i.restrict(param)) })
}

func (i *id) Reject(privateData []byte) error {
	return i.do(Reject, func() error { return i.inner.Reject(privateData) })
}

func (i *id) QPAttr(state provider.QPState) (provider.QPAttr, provider.QPAttrMask, error) {
	if err := i.check(InitQPAttr); err != nil {
		return provider.QPAttr{}, 0, err
	}
	return i.inner.QPAttr(state)
}

func (i *id) Establish() error { return i.do(Establish, i.inner.Establish) }

func (i *id) NotifyEstablished() error { return i.do(Notify, i.inner.NotifyEstablished) }

func (i *id) Disconnect() error {
	if q := i.qp.Load(); q != nil {
		defer q.settle()
	}
	return i.do(Disconnect, i.inner.Disconnect)
}

func (i *id) AwaitDelivery() { i.inner.AwaitDelivery() }

func (i *id) Migrate(to provider.EventChannel) error {
	target, ok := to.(*channel)
	if !ok || target.p != i.p {
		return syscall.EINVAL
	}
	return i.do(Migrate, func() error {
		from := i.moveTo(target)
		err := i.inner.Migrate(target.inner)
		if err != nil {
			i.moveTo(from)
		}
		return err
	})
}

func (i *id) Join(group netip.Addr, sendOnly bool) error {
	i.joining.Lock()
	defer i.joining.Unlock()
	err := i.do(Join, func() error { return i.inner.Join(group, sendOnly) })
	if err == nil {
		if i.groups == nil {
			i.groups = map[netip.Addr]bool{}
		}
		i.groups[group] = true
	}
	return err
}

func (i *id) Leave(group netip.Addr) error {
	i.joining.Lock()
	defer i.joining.Unlock()
	if member, known := i.groups[group]; member || !known {
		if err := i.inner.Leave(group); err != nil {
			return err
		}
	}
	delete(i.groups, group)
	i.p.routing.Lock()
	defer i.p.routing.Unlock()
	for _, e := range i.unfetched() {
		if e.Group != group {
			i.held = append(i.held, e)
		}
	}
	i.release()
	// librdmacm has detached the QP and forgotten the group by the time that the kernel can refuse.
	return i.check(Leave)
}

func (i *id) loseGroup(group netip.Addr) bool {
	i.joining.Lock()
	defer i.joining.Unlock()
	if !i.groups[group] || i.inner.Leave(group) != nil {
		return false
	}
	i.groups[group] = false
	return true
}

func (i *id) SetTOS(tos uint8) error {
	return i.do(SetOption, func() error { return i.inner.SetTOS(tos) })
}

func (i *id) SetACKTimeout(exponent uint8) error {
	return i.do(SetOption, func() error { return i.inner.SetACKTimeout(exponent) })
}

func (i *id) SetReuseAddr(on bool) error {
	return i.do(SetOption, func() error { return i.inner.SetReuseAddr(on) })
}

func (i *id) SetIPv6Only(on bool) error {
	return i.do(SetOption, func() error { return i.inner.SetIPv6Only(on) })
}

func (i *id) Route() provider.Route {
	route := i.inner.Route()
	if route.Device != nil {
		i.tied.CompareAndSwap(nil, i.p.deviceFor(route.Device))
		route.Device = i.tied.Load()
	}
	return route
}

func (i *id) Close() error {
	return i.close(i.inner.Close, func() {
		forget(i.p, i.p.ids, i.inner)
		i.p.routing.Lock()
		unfetched := i.unfetched()
		i.p.routing.Unlock()
		for _, e := range unfetched {
			if e.Listener == provider.ID(i) {
				_ = e.ID.Close()
			}
		}
	})
}
