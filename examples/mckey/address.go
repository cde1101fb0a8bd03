package main

import (
	"context"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// lookUp returns the IP address of a host, which may be a name or an address of either family.
func lookUp(ctx context.Context, host string) (netip.Addr, error) {
	addr, err := cmevents.Resolve(ctx, "["+host+"]:0")
	return addr.Addr(), err
}

// sourceFor asks the connection manager which local address leads to group.
func sourceFor(ctx context.Context, p *verbs.Provider, group netip.Addr) (netip.Addr, error) {
	channel, err := cmevents.NewChannel(p)
	if err != nil {
		return netip.Addr{}, err
	}
	defer channel.Close()
	id, err := channel.NewID(cmevents.SpaceUDP)
	if err != nil {
		return netip.Addr{}, err
	}
	defer id.Close()
	var anySource netip.AddrPort
	const defaultTimeout = 0
	if err := id.ResolveAddr(anySource, netip.AddrPortFrom(group, 0), defaultTimeout); err != nil {
		return netip.Addr{}, err
	}
	event, err := channel.Wait(ctx)
	if err != nil {
		return netip.Addr{}, err
	}
	return id.LocalAddr().Addr(), event.Err
}
