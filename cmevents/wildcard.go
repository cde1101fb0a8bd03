package cmevents

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// bothFamilies lets an id on :: take IPv4 too. One of the kernel's ids does not
// always: never on siw, and nowhere if net.ipv6.bindv6only is set. So the id
// takes IPv6 alone, and has a twin on 0.0.0.0 whose events count as its own.
type bothFamilies struct {
	// mu is held across every call that must reach the id and its twin alike.
	mu     sync.Mutex
	twin   provider.ID
	v6Only bool
	// options are those that were set while a twin could still be made.
	options []func(provider.ID) error
}

// portTries bounds the search for a port that is free in both families.
const portTries = 16

// onBoth makes a call on the id and on its twin, if it has one.
func (id *ID) onBoth(call func(provider.ID) error) error {
	id.both.mu.Lock()
	defer id.both.mu.Unlock()
	return id.onBothLocked(call)
}

func (id *ID) onBothLocked(call func(provider.ID) error) error {
	if err := call(id.inner); err != nil || id.both.twin == nil {
		return err
	}
	return call(id.both.twin)
}

func (id *ID) setOption(set func(provider.ID) error) error {
	id.both.mu.Lock()
	defer id.both.mu.Unlock()
	err := id.onBothLocked(set)
	if err == nil && !id.LocalAddr().IsValid() {
		id.both.options = append(id.both.options, set)
	}
	return err
}

func (id *ID) bind(addr netip.AddrPort) error {
	id.both.mu.Lock()
	defer id.both.mu.Unlock()
	if addr.Addr() != netip.IPv6Unspecified() || id.both.v6Only || id.channel.Load().usesSockets() {
		return id.inner.Bind(addr)
	}
	err := id.inner.SetIPv6Only(true)
	if err != nil {
		return err
	}
	for range portTries {
		if err = id.bindWithTwin(addr.Port()); addr.Port() != 0 || !isAny(err, syscall.EADDRINUSE, syscall.EADDRNOTAVAIL) {
			break
		}
	}
	return err
}

// bindWithTwin binds the twin first, because only that can be made afresh for another port.
func (id *ID) bindWithTwin(port uint16) error {
	twin, err := id.channel.Load().inner.NewID(provider.PortSpace(id.space))
	if err != nil {
		return err
	}
	for _, set := range id.both.options {
		err = errors.Join(err, set(twin))
	}
	if err == nil {
		err = twin.Bind(netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	}
	if err == nil {
		err = id.inner.Bind(netip.AddrPortFrom(netip.IPv6Unspecified(), twin.Route().Local.Port()))
	}
	if err != nil {
		_ = twin.Close() // It has no QP, and so cannot refuse.
		return err
	}
	id.both.twin = twin
	openIDs.Store(twin, id)
	return nil
}

// usesSockets reports whether ids are the host's own sockets, which serve loopback and take both families unaided.
func (c *Channel) usesSockets() bool {
	devices, _ := c.provider.Devices()
	return slices.ContainsFunc(devices, func(d *verbs.Device) bool { return d.Info().Capabilities.Has(verbs.CapLoopbackAddress) })
}

// thisHost is where a dial to a wildcard goes, as in package net. That is the
// loopback address where devices serve it, and otherwise the dial's source or a port's address.
func (id *ID) thisHost(wildcard, source netip.Addr) netip.Addr {
	c := id.channel.Load()
	suits := func(a netip.Addr) bool { return a.IsValid() && !a.IsUnspecified() && a.Is4() == wildcard.Is4() }
	if !c.usesSockets() {
		own := []netip.Addr{source, id.LocalAddr().Addr()}
		for _, port := range c.ports() {
			if port.State == verbs.PortActive {
				own = append(own, port.Addrs...)
			}
		}
		if i := slices.IndexFunc(own, suits); i >= 0 {
			return own[i]
		}
	}
	if wildcard.Is4() {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}
