package cmevents

import (
	"errors"
	"net/netip"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// dualStack lets an id that is bound to :: take IPv4 too. A single kernel id fails to do that on
// siw, and on every device if net.ipv6.bindv6only is set. So the user's id takes IPv6 alone, and a
// second, hidden id is bound to 0.0.0.0. The hidden id's events are reported as events of the
// user's id.
type dualStack struct {
	// mu is held across every call that must reach both ids.
	mu sync.Mutex
	// ipv4 is the hidden id, or nil.
	ipv4   provider.ID
	v6Only bool
	// options are the options that were set before Bind. The hidden id gets them too.
	options []func(provider.ID) error
}

// portTries limits the search for a port that is free in both families.
const portTries = 16

// onBoth makes a call on the provider's id, and then on the IPv4 id if there is one.
func (id *ID) onBoth(call func(provider.ID) error) error {
	id.dual.mu.Lock()
	defer id.dual.mu.Unlock()
	return id.onBothLocked(call)
}

func (id *ID) onBothLocked(call func(provider.ID) error) error {
	if err := call(id.inner); err != nil {
		return err
	}
	if id.dual.ipv4 == nil {
		return nil
	}
	return call(id.dual.ipv4)
}

// setOption sets an option on both ids. Before Bind it also records the option, for an IPv4 id that
// Bind may make.
func (id *ID) setOption(set func(provider.ID) error) error {
	id.dual.mu.Lock()
	defer id.dual.mu.Unlock()
	err := id.onBothLocked(set)
	if err == nil && !id.LocalAddr().IsValid() {
		id.dual.options = append(id.dual.options, set)
	}
	return err
}

// bind binds the provider's id, together with an IPv4 id if addr calls for one.
func (id *ID) bind(addr netip.AddrPort) error {
	id.dual.mu.Lock()
	defer id.dual.mu.Unlock()
	if addr.Addr() != netip.IPv6Unspecified() || id.dual.v6Only || id.channel.Load().usesSockets() {
		return id.inner.Bind(addr)
	}
	err := id.inner.SetIPv6Only(true)
	if err != nil {
		return err
	}
	for range portTries {
		err = id.bindBothFamilies(addr.Port())
		pickedPortIsTaken := addr.Port() == 0 && isAny(err, syscall.EADDRINUSE, syscall.EADDRNOTAVAIL)
		if !pickedPortIsTaken {
			break
		}
	}
	return err
}

// bindBothFamilies makes the IPv4 id, and binds both ids to one port. The IPv4 id goes first and
// picks the port, because it can be made afresh for another try, and the user's id cannot.
func (id *ID) bindBothFamilies(port uint16) error {
	ipv4, err := id.channel.Load().inner.NewID(provider.PortSpace(id.space))
	if err != nil {
		return err
	}
	for _, set := range id.dual.options {
		err = errors.Join(err, set(ipv4))
	}
	if err == nil {
		err = ipv4.Bind(netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	}
	if err == nil {
		err = id.inner.Bind(netip.AddrPortFrom(netip.IPv6Unspecified(), ipv4.Route().Local.Port()))
	}
	if err != nil {
		_ = ipv4.Close() // It has no QP, so closing it cannot be refused.
		return err
	}
	id.dual.ipv4 = ipv4
	openIDs.Store(ipv4, id)
	return nil
}
