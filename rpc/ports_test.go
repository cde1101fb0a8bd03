package rpc

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

// portsAt returns a port for each list of addresses.
func portsAt(ports ...[]string) (all []portAddress) {
	for number, addrs := range ports {
		for _, addr := range addrs {
			all = append(all, portAddress{netip.AddrPortFrom(netip.MustParseAddr(addr), 1), portNumber(number)})
		}
	}
	return all
}

func TestRailsPairPortsOfOneNetworkAndShareNone(t *testing.T) {
	type p = []string
	for name, c := range map[string]struct {
		fabric
		want []string
	}{
		"a network for each rail": {
			fabric{hostPorts{addresses: portsAt(p{"10.1.0.7"}, p{"10.2.0.7"})}, portsAt(p{"10.2.0.9"}, p{"10.1.0.9"})},
			[]string{"10.2.0.7 10.2.0.9", "10.1.0.7 10.1.0.9"},
		},
		"one network for all": {
			fabric{hostPorts{addresses: portsAt(p{"10.0.0.1"}, p{"10.0.0.2"})}, portsAt(p{"10.0.0.65"}, p{"10.0.0.66"})},
			[]string{"10.0.0.1 10.0.0.65", "10.0.0.2 10.0.0.66"},
		},
		"a port with several addresses": {
			fabric{
				hostPorts{addresses: portsAt(p{"10.1.0.7", "10.2.0.7", "fd00::7", "169.254.0.7"})},
				portsAt(p{"10.1.0.9"}, p{"10.2.0.9"}),
			},
			[]string{"10.1.0.7 10.1.0.9"},
		},
		"the host's routes": {
			fabric{hostPorts{routed: true}, portsAt(p{"10.1.0.9"}, p{"10.2.0.9"})},
			[]string{"invalid IP 10.1.0.9", "invalid IP 10.2.0.9"},
		},
	} {
		var taken []railRoute
		var got []string
		for _, r := range c.routes() {
			if !slices.ContainsFunc(taken, func(other railRoute) bool { return c.overlap(r, other) }) {
				taken = append(taken, r)
				got = append(got, fmt.Sprint(r.local, r.remote.Addr()))
			}
		}
		assert.Equal(t, c.want, got, name)
	}
}

func TestAServerCannotSendItsClientSomewhereUnlike(t *testing.T) {
	for first, allowed := range map[string]string{"127.0.0.1": "127.0.0.2", "10.0.0.1": "192.0.2.1", "fd00::1": "fd00::2"} {
		for _, addr := range []string{"127.0.0.2", "192.0.2.1", "fd00::2", "::1", "0.0.0.0", "224.0.0.1", "169.254.0.1", "fe80::1"} {
			assert.Equal(t, addr == allowed, isAlike(netip.MustParseAddr(addr), netip.MustParseAddr(first)), "%s after %s", addr, first)
		}
	}
}
