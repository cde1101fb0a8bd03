package faulty

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// id wraps a CM id. The handling of its events is in channel.go.
type id struct {
	object
	inner provider.ID
	// bound caches the result of boundDevice.
	bound      atomic.Pointer[device]
	attachedQP atomic.Pointer[qp]
	// unaccepted is set on the id of a connection request until Accept.
	unaccepted atomic.Bool

	// Provider.routing guards channel, and held, which is the events that are being delayed.
	channel *channel
	held    []provider.Event

	// joining guards groups, and is held across each join and leave.
	joining sync.Mutex
	// groups has an entry for each group that the user has joined and not left. The entry is false
	// if DropGroup has ended the membership, in which case the inner id has left already.
	groups map[netip.Addr]bool
}

// boundDevice returns the id's device, or nil if it has none yet. An id whose device was removed
// keeps the removed device, even after RestoreDevices.
func (i *id) boundDevice() *device {
	if i.bound.Load() == nil {
		if inner := i.inner.Route().Device; inner != nil {
			i.bound.CompareAndSwap(nil, i.provider.deviceFor(inner))
		}
	}
	return i.bound.Load()
}

// check returns the error with which a call on the id must fail, or nil.
func (i *id) check(call Call) error {
	if i.boundDevice().gone() {
		return syscall.ENODEV
	}
	return i.provider.fault(call)
}

// do runs inner, unless the call must fail.
func (i *id) do(call Call, inner func() error) error {
	if err := i.check(call); err != nil {
		return err
	}
	return inner()
}

func (i *id) Bind(addr netip.AddrPort) error {
	err := i.do(Bind, func() error { return i.inner.Bind(addr) })
	if err == nil && i.boundDevice().gone() {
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
	bound := i.boundDevice()
	if !ok || (bound != nil && bound != owner.device) {
		return nil, syscall.EINVAL
	}
	q, err := owner.newQP(config, func(config provider.QPConfig) (provider.QP, error) {
		return i.inner.NewQP(owner.inner, config)
	})
	if err != nil {
		return nil, err
	}
	i.attachedQP.Store(q)
	return q, nil
}

func (i *id) restrict(param provider.ConnParam) provider.ConnParam {
	if i.provider.config.Without.Has(provider.CapWaitsForReceive) {
		param.RNRRetryCount = 0
	}
	return param
}

func (i *id) Connect(param provider.ConnParam) error {
	return i.do(Connect, func() error { return i.inner.Connect(i.restrict(param)) })
}

func (i *id) Accept(param provider.ConnParam) error {
	// The flag is cleared before the check. So a removal of the device at the same time is either
	// reported to the id or fails this call, and cannot go unnoticed.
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
	if q := i.attachedQP.Load(); q != nil {
		defer q.endDelay()
	}
	return i.do(Disconnect, i.inner.Disconnect)
}

func (i *id) AwaitDelivery() { i.inner.AwaitDelivery() }

func (i *id) Migrate(to provider.EventChannel) error {
	target, ok := to.(*channel)
	if !ok || target.provider != i.provider {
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
	// The inner id has left already if DropGroup ended the membership. For an unknown group it is
	// asked all the same, so that it gives its own error.
	if member, known := i.groups[group]; member || !known {
		if err := i.inner.Leave(group); err != nil {
			return err
		}
	}
	delete(i.groups, group)
	i.provider.routing.Lock()
	defer i.provider.routing.Unlock()
	// Discard the events about this group that the user has yet to fetch.
	for _, e := range i.takeUnfetched() {
		if e.Group != group {
			i.held = append(i.held, e)
		}
	}
	i.release()
	// The failure comes last because it does so in librdmacm, which has detached the QP and
	// forgotten the group by the time that the kernel can refuse.
	return i.check(Leave)
}

// loseGroup ends a membership behind the user's back, and reports whether there was one.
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
		i.bound.CompareAndSwap(nil, i.provider.deviceFor(route.Device))
		route.Device = i.bound.Load()
	}
	return route
}

func (i *id) Close() error {
	return i.close(i.inner.Close, func() {
		remove(i.provider, i.provider.ids, i.inner)
		i.provider.routing.Lock()
		unfetched := i.takeUnfetched()
		i.provider.routing.Unlock()
		// Nobody else will close the requests that a listener has not delivered.
		for _, e := range unfetched {
			if e.Listener == provider.ID(i) {
				_ = e.ID.Close()
			}
		}
	})
}
