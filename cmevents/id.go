package cmevents

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	opResolveAddr  = "resolve address"
	opResolveRoute = "resolve route to"
	opJoin         = "join group"

	defaultResolveTimeout = 2 * time.Second
)

// An id's handle gives it a QP that was made ahead. It is nil on a provider that gains nothing by that.
type (
	qpAdopter = interface{ AdoptQP(*verbs.QP) error }
	idHandle  = handle.Of[qpAdopter]
)

// ID is a listener, one end of a connection, or a member of multicast groups.
// It is the same pointer in all its events, so it can key a map.
type ID struct {
	idHandle
	inner   provider.ID
	channel atomic.Pointer[Channel]
	// target is kept because the provider reports no peer until it is resolved.
	target atomic.Pointer[netip.AddrPort]
	// request is set on an id that came in a connect request.
	request *depths
	// zone belongs to such an id's link-local addresses.
	zone  string
	hasQP atomic.Bool
	both  *bothFamilies
	space PortSpace
}

// Space returns the id's port space.
func (id *ID) Space() PortSpace { return id.space }

// Device returns the device that the id is tied to. It is nil until the id is
// bound to a device's own address or has resolved one, and for a wildcard listener.
func (id *ID) Device() *verbs.Device {
	return id.channel.Load().stack.PublicDevice(id.inner.Route().Device)
}

// Port returns the number of the id's port on its device, or 0.
func (id *ID) Port() uint8 { return id.inner.Route().Port }

// LocalAddr returns the id's own address, with the port that was picked for it.
func (id *ID) LocalAddr() netip.AddrPort { return id.withZone(id.inner.Route().Local) }

// RemoteAddr returns the peer's address, or the zero value if there is no peer.
func (id *ID) RemoteAddr() netip.AddrPort {
	if target := id.target.Load(); target != nil {
		return *target
	}
	if remote := id.inner.Route().Remote; !remote.Addr().IsUnspecified() {
		return id.withZone(remote)
	}
	return netip.AddrPort{}
}

// String gives the id's addresses.
func (id *ID) String() string {
	text := id.space.String() + " id"
	if local := id.LocalAddr(); local.IsValid() {
		text += " at " + local.String()
	}
	if remote := id.RemoteAddr(); remote.IsValid() {
		text += " with peer " + remote.String()
	}
	return text
}

func (id *ID) failed(op string, err error) error {
	if err == nil {
		return nil
	}
	return &Error{Op: op, Addr: id.RemoteAddr(), Err: err}
}

// inOrder explains the bare EINVAL of a call that came at the wrong step.
func inOrder(err error, rule string) error {
	if _, hasWords := errors.AsType[*explained](err); !hasWords && errors.Is(err, syscall.EINVAL) {
		return explain(fmt.Sprintf("%v; %s", err, rule), err)
	}
	return err
}

// Bind gives the id a local address: a wildcard, or one of [verbs.PortInfo.Addrs].
// On :: it takes IPv4 too, whose addresses are reported unmapped, unless [ID.SetIPv6Only] says otherwise.
// Port 0 picks a free port. A port that is taken gives [syscall.EADDRINUSE], and
// an address that no device has gives [syscall.EADDRNOTAVAIL] and lists those that do.
func (id *ID) Bind(addr netip.AddrPort) error {
	addr = unmap(addr)
	err := id.checkAddr(addr.Addr())
	if err == nil {
		if err = id.bind(addr); err != nil {
			err = inOrder(id.bindFailure(addr, err), "an id is bound once, before anything else")
		}
	}
	if err != nil {
		return &Error{Op: "bind", Addr: addr, Err: err}
	}
	return nil
}

// Listen makes a bound id take connect requests. The backlog bounds those not
// yet fetched from the channel; zero means the system's maximum.
func (id *ID) Listen(backlog int) error {
	if err := id.onBoth(func(inner provider.ID) error { return inner.Listen(backlog) }); err != nil {
		addr := id.LocalAddr()
		return &Error{Op: "listen on", Addr: addr, Err: inOrder(id.bindFailure(addr, err), "only an id that is just bound can listen")}
	}
	return nil
}

// ResolveAddr starts to find the device that leads to dst, which may be a
// multicast group, or a wildcard for this host. A zero src means any, and a zero timeout 2 s.
// [EventAddrResolved] or [EventAddrError] follows.
func (id *ID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	src, dst = unmap(src), unmap(dst)
	if dst.Addr().IsUnspecified() {
		dst = netip.AddrPortFrom(id.thisHost(dst.Addr(), src.Addr()), dst.Port())
	}
	err := id.checkAddr(dst.Addr())
	switch {
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		err = explain(err.Error(), ErrAddrNotResolved, err)
	case err != nil:
	case lacksZone(dst.Addr()) && !src.IsValid() && !id.LocalAddr().IsValid():
		err = explain(errNoZone.Error(), ErrAddrNotResolved, errNoZone)
	case src.IsValid() && src.Addr().Is4() != dst.Addr().Is4():
		err = invalid("the source %s is of another IP family", src.Addr())
	default:
		// The event can be fetched before the call returns, and names the target.
		previous := id.target.Swap(&dst)
		if err = id.inner.ResolveAddr(src, dst, resolveTimeout(timeout)); err != nil {
			id.target.Store(previous)
			err = id.resolveFailure(src, err)
		}
	}
	if err != nil {
		return &Error{Op: opResolveAddr, Addr: dst, Err: err}
	}
	return nil
}

func (id *ID) resolveFailure(src netip.AddrPort, err error) error {
	switch {
	case src.IsValid() && isAny(err, syscall.EADDRINUSE, syscall.EADDRNOTAVAIL, syscall.ENODEV, syscall.EACCES):
		return fmt.Errorf("from %s: %w", src, id.bindFailure(src, err))
	case isAny(err, syscall.ENODEV, syscall.EADDRNOTAVAIL, syscall.ENETUNREACH, syscall.ENETDOWN, syscall.EHOSTUNREACH):
		return fmt.Errorf("%w; %s", id.addrNotResolved(err), usableAddrs(id.channel.Load().ports()))
	default:
		return inOrder(err, "only a new or bound id can resolve an address")
	}
}

func resolveTimeout(timeout time.Duration) time.Duration {
	return max(cmp.Or(timeout, defaultResolveTimeout), time.Millisecond)
}

// ResolveRoute starts to find the path to the resolved address. A zero timeout
// means 2 s. [EventRouteResolved] or [EventRouteError] follows.
func (id *ID) ResolveRoute(timeout time.Duration) error {
	err := id.inner.ResolveRoute(resolveTimeout(timeout))
	if isAny(err, syscall.ENETUNREACH, syscall.EHOSTUNREACH, syscall.ENETDOWN, syscall.ENODEV) {
		err = id.routeFailure(err)
	}
	return id.failed(opResolveRoute, inOrder(err, "call it once, after EventAddrResolved"))
}

// NewQP makes the QP that the connection manager drives for this id: an RC QP
// in INIT, ready for receives, or a UD QP in RTS. The PD must be of [ID.Device].
// A zero config.Type means that of the id's port space. Close the QP before the id.
func (id *ID) NewQP(pd *verbs.PD, config verbs.QPConfig) (*verbs.QP, error) {
	kind := id.qpType()
	config.Type = cmp.Or(config.Type, kind)
	var err error
	switch device := id.Device(); {
	case pd == nil:
		err = invalid("the PD is nil")
	case config.Type != kind:
		err = invalid("an id in port space %s takes a %s QP, not %s", id.space, kind, config.Type)
	case device != nil && device != pd.Device():
		err = invalid("the PD belongs to %s, but the id to %s; make one from ID.Device", pd.Device(), device)
	default:
		var qp *verbs.QP
		if qp, err = id.channel.Load().stack.PublicQP(pd, config, id.createQP); err == nil {
			id.hasQP.Store(true)
			return qp, nil
		}
	}
	return nil, id.failed("set up QP", err)
}

func (id *ID) createQP(pd provider.PD, config provider.QPConfig) (provider.QP, error) {
	qp, err := id.inner.NewQP(pd, config)
	return qp, inOrder(err, "an id takes one QP, once it has a device")
}

// adoptingID is an ID as its handle shows it.
type adoptingID ID

// AdoptQP is NewQP with a QP that is still in RESET.
func (a *adoptingID) AdoptQP(qp *verbs.QP) error {
	id := (*ID)(a)
	adopter, _ := id.inner.(provider.QPAdopter)
	if err := adopter.AdoptQP(handle.Get[provider.QP](qp)); err != nil {
		return id.failed("set up QP", err)
	}
	id.hasQP.Store(true)
	return nil
}

func (id *ID) qpType() verbs.QPType {
	if id.space.datagram() {
		return verbs.UD
	}
	return verbs.RC
}

// Migrate moves the id, and its events not yet fetched, to another channel of the same provider.
func (id *ID) Migrate(to *Channel) error {
	if to == nil || to.stack != id.channel.Load().stack {
		return id.failed("migrate CM id", invalid("the channel is nil, or of another provider"))
	}
	if err := id.onBoth(func(inner provider.ID) error { return inner.Migrate(to.inner) }); err != nil {
		return id.failed("migrate CM id", err)
	}
	id.channel.Swap(to).settle()
	return nil
}

// Close destroys the id: it stops listening, rejects an unanswered request,
// aborts a connection and leaves groups. Events not yet fetched are dropped. It
// fails while the id's QP is open.
func (id *ID) Close() error {
	err := id.inner.Close()
	id.both.mu.Lock()
	twin := id.both.twin
	id.both.mu.Unlock()
	if err == nil && twin != nil {
		err = twin.Close()
	}
	if errors.Is(err, syscall.EBUSY) {
		err = explain("it still has a QP; close that first", err)
	}
	if err != nil {
		return id.failed("close CM id", err)
	}
	// A request that is being fetched must still find its listener, or its new id would be lost.
	id.channel.Load().settle()
	openIDs.Delete(id.inner)
	openIDs.Delete(twin)
	return nil
}
