package testenv

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// LinkLocal returns one of this host's own link-local IPv6 addresses, with its
// zone. Traffic to it stays on the host. Outside the guest it skips the test if there is none.
func LinkLocal(t testing.TB) netip.Addr {
	t.Helper()
	port, err := Device(t).Port(1)
	require.NoError(t, err)
	if i := slices.IndexFunc(port.Addrs, func(a netip.Addr) bool { return a.Zone() != "" }); i >= 0 {
		return port.Addrs[i]
	}
	require.False(t, InGuest(), "the guest's link has no link-local address")
	links, err := net.Interfaces()
	require.NoError(t, err)
	for _, link := range links {
		if link.Flags&net.FlagRunning == 0 {
			continue
		}
		addrs, _ := link.Addrs()
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			if err != nil {
				continue
			}
			if addr := prefix.Addr(); addr.Is6() && addr.IsLinkLocalUnicast() {
				return addr.WithZone(link.Name)
			}
		}
	}
	t.Skip("this machine has no link-local IPv6 address")
	return netip.Addr{}
}
