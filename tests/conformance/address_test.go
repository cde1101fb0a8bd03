package conformance

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func inEachSpace(t *testing.T, test func(t *testing.T, space cmevents.PortSpace)) {
	testenv.RequireIPv6(t)
	t.Run("RC", func(t *testing.T) { test(t, cmevents.SpaceTCP) })
	t.Run("UD", func(t *testing.T) {
		testenv.Require(t, verbs.CapUD)
		test(t, cmevents.SpaceUDP)
	})
}

// reach connects a new client to the listener at host, and checks the addresses that both sides see.
func reach(server *end, listener *cmevents.ID, host netip.Addr) (client *end) {
	t, to := server.t, netip.AddrPortFrom(host, listener.LocalAddr().Port())
	t.Helper()
	client = newEnd(t)
	client.id = client.newID(listener.Space())
	client.dial(to)
	require.Same(t, listener, server.takeRequest().Listener)
	server.accept(client)
	assert.Equal(t, to, server.id.LocalAddr())
	assert.Equal(t, to, client.id.RemoteAddr())
	assert.Equal(t, host, client.id.LocalAddr().Addr())
	assert.Equal(t, host, server.id.RemoteAddr().Addr())
	return client
}

func TestTheIPv6WildcardTakesBothFamilies(t *testing.T) {
	inEachSpace(t, func(t *testing.T, space cmevents.PortSpace) {
		first, server := newEnd(t), newEnd(t)
		listener := first.listen(space, netip.IPv6Unspecified())
		require.NoError(t, listener.Migrate(server.events))
		t.Cleanup(func() { require.NoError(t, listener.Close()) })
		reach(server, listener, testenv.Host())
		reach(server, listener, testenv.Host6())

		ipv4 := netip.AddrPortFrom(netip.IPv4Unspecified(), listener.LocalAddr().Port())
		require.ErrorIs(t, first.newID(space).Bind(ipv4), syscall.EADDRINUSE)
	})
}

func TestClosingAWildcardListenerFreesItsPortInBothFamilies(t *testing.T) {
	inEachSpace(t, func(t *testing.T, space cmevents.PortSpace) {
		e := newEnd(t)
		listener := e.listen(space, netip.IPv6Unspecified())
		addr := listener.LocalAddr()
		require.NoError(t, listener.Close())
		again := e.newID(space)
		require.NoError(t, again.Bind(addr))
		require.NoError(t, again.Listen(0))
	})
}

func TestAWildcardOfOneFamilyRefusesTheOther(t *testing.T) {
	inEachSpace(t, func(t *testing.T, space cmevents.PortSpace) {
		for wildcard, other := range map[netip.Addr]netip.Addr{netip.IPv4Unspecified(): testenv.Host6(), netip.IPv6Unspecified(): testenv.Host()} {
			client, server := newEnd(t), newEnd(t)
			listener := server.newID(space)
			require.NoError(t, listener.SetIPv6Only(true))
			require.NoError(t, listener.Bind(anyPort(wildcard)))
			require.NoError(t, listener.Listen(0))
			client.id = client.newID(space)
			client.resolve(netip.AddrPortFrom(other, listener.LocalAddr().Port()))
			client.newQP()
			err := client.id.Connect(client.param)
			if err == nil {
				err = client.nextEvent().Err
			}
			// RoCE cannot tell that case from an application's refusal, and says so.
			assert.Regexp(t, "nobody listens there|port bound to another of its addresses", err, "on %s", wildcard)
		}
	})
}

func TestALinkLocalAddressKeepsItsZone(t *testing.T) {
	inEachSpace(t, func(t *testing.T, space cmevents.PortSpace) {
		host := testenv.LinkLocal(t)
		for _, bound := range []netip.Addr{host, netip.IPv6Unspecified()} {
			server := newEnd(t)
			listener := server.listen(space, bound)
			assert.Equal(t, bound, listener.LocalAddr().Addr())
			client := reach(server, listener, host)
			if space == cmevents.SpaceTCP {
				client.sendTo(server, "on the link")
				continue
			}
			server.awaitDatagram()
			client.awaitDatagram()
			client.sendDatagram(client.addressOf(server), "there")
			c, _ := server.gotDatagram("there")
			server.replyTo(c, "and back")
			client.gotDatagram("and back")
		}
	})
}

func TestAMissingOrUnknownZoneIsExplained(t *testing.T) {
	e, host := newEnd(t), testenv.LinkLocal(t)
	for zone, words := range map[string]string{"": "needs its interface as a zone", "nowhere0": `no interface "nowhere0"`} {
		addr := netip.AddrPortFrom(host.WithZone(zone), 7471)
		assert.ErrorContains(t, e.newID(cmevents.SpaceTCP).Bind(addr), words)
		assert.ErrorContains(t, e.newID(cmevents.SpaceTCP).ResolveAddr(netip.AddrPort{}, addr, 0), words)
	}
}

func TestADialToAWildcardReachesThisHost(t *testing.T) {
	testenv.RequireIPv6(t)
	for wildcard, host := range map[netip.Addr]netip.Addr{netip.IPv4Unspecified(): testenv.Host(), netip.IPv6Unspecified(): testenv.Host6()} {
		client, server := newEnd(t), newEnd(t)
		listening := server.listen(cmevents.SpaceTCP, wildcard).LocalAddr()
		client.dial(listening)
		server.takeRequest()
		server.accept(client)
		assert.Equal(t, netip.AddrPortFrom(host, listening.Port()), client.id.RemoteAddr())
	}
}
