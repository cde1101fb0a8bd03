//go:build linux

package interfaces

import (
	"errors"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestPublishedDatagramsThatCannotLeaveAreUnsentWithTheCause(t *testing.T) {
	const count = 100
	for name, c := range map[string]struct {
		spoil func(*link)
		cause syscall.Errno
	}{
		"link down":       {(*link).setDown, syscall.ENETDOWN},
		"address removed": {(*link).removeAddress, syscall.EADDRNOTAVAIL},
	} {
		t.Run(name, func(t *testing.T) {
			k := newLink(t, subnet4)
			m := join(t, rig.NewTidyLoop(t, loop.Config{}), k.addr, group4, mcast.JoinConfig{})
			e, ctx := m.Endpoint(), testenv.Context(t)
			requireHeard(t, m, m, "before")
			require.NoError(t, e.Flush(ctx))
			sent := e.Stats().DatagramsSent

			c.spoil(k)
			for range count {
				require.NoError(t, m.Publish([]byte("tick")))
			}
			require.Error(t, e.Flush(ctx))
			assert.Equal(t, sent, e.Stats().DatagramsSent)
			assert.EqualValues(t, count, e.Stats().Unsent)
			testenv.Eventually(t, func() bool { return m.errors.Load() == count }, "OnSendError")
			// Until the endpoint has heard of the change, the cause is in the words of the host or the device.
			repeatUntil(t, "the cause is not named", func() bool { return errors.Is(errors.Join(m.Publish(nil), e.Flush(ctx)), c.cause) })

			k.restore()
			requireHeard(t, m, m, "after")
		})
	}
}

// pair is an endpoint on the link, and a peer that counts what it gets from there.
type pair struct {
	*qpactor.Endpoint
	live    qpactor.Peer
	arrived atomic.Int64
}

func newPair(t *testing.T, k *link) *pair {
	p, l, config := &pair{}, rig.NewLoop(t, loop.Config{}), qpactor.EndpointConfig{LocalAddr: k.addr, RecvDepth: 256}
	p.Endpoint = rig.OpenEndpoint(t, l, config, qpactor.EndpointHandler{})
	p.live = rig.PeerOf(t, p.Endpoint, rig.OpenEndpoint(t, l, config, qpactor.EndpointHandler{
		OnDatagram: func(*qpactor.Endpoint, qpactor.Datagram) { p.arrived.Add(1) },
	}))
	return p
}

func TestADatagramThatTheHostRefusesIsUnsentAndStopsNoOther(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("only the embedded provider sends through the host's sockets")
	}
	const count = 50
	for cause, commands := range map[syscall.Errno][]string{
		syscall.ENETUNREACH: {"ip route del 203.0.113.0/24"},
		syscall.ENOBUFS:     {"ip link set roam0 arp off", "tc qdisc add dev roam0 root pfifo limit 0"},
	} {
		t.Run(cause.Error(), func(t *testing.T) {
			k := newLink(t, subnet4)
			for _, command := range commands {
				run(t, "%s", command)
			}
			p := newPair(t, k)
			refused, err := p.PeerAt(k.neighbour(0), someQP, someQPsKey)
			require.NoError(t, err)
			for i := range count {
				require.NoError(t, errors.Join(p.Send(refused, make([]byte, 4*i)), p.Send(p.live, make([]byte, 4*i))))
			}
			assert.ErrorIs(t, p.Flush(testenv.Context(t)), cause)
			testenv.Eventually(t, func() bool { return p.arrived.Load() == count })
			assert.EqualValues(t, count, p.Stats().Unsent)
			assert.Zero(t, p.Stats().Recoveries)
		})
	}
}

func TestAnswersFromAClosedPortFailNoLaterDatagram(t *testing.T) {
	const count = 200
	p := newPair(t, newLink(t, subnet4))
	gone := p.live
	gone.QPNumber = someQP
	for range count {
		require.NoError(t, errors.Join(p.Send(gone, nil), p.Send(p.live, nil)))
	}
	require.NoError(t, p.Flush(testenv.Context(t)))
	testenv.Eventually(t, func() bool { return p.arrived.Load() == count })
}

func TestDatagramsToSilentHostsLeaveRoomForThoseToALiveOne(t *testing.T) {
	const rounds, silentHosts = 200, 4
	k := newLink(t, subnet4)
	// The kernel gives up on no neighbour while the test lasts, so a datagram that waits for that never arrives.
	// What it queues for them overflows a default socket, and fits the widest that a default net.core.wmem_max allows.
	run(t, "ip ntable change name arp_cache dev %s mcast_probes 1000 queue 32", linkName)
	p, ctx, data := newPair(t, k), testenv.Context(t), make([]byte, 1000)
	defer p.Abort(nil)
	for range rounds {
		for host := range silentHosts {
			silent, err := p.PeerAt(k.neighbour(host), someQP, someQPsKey)
			require.NoError(t, err)
			require.NoError(t, p.SendContext(ctx, silent, data))
		}
		require.NoError(t, p.SendContext(ctx, p.live, data))
	}
	testenv.Eventually(t, func() bool { return p.arrived.Load() == rounds })
}

func TestAHostThatFallsSilentHoldsUpALiveOneOnlyOnce(t *testing.T) {
	testenv.RequireGuest(t)
	const rounds, each = 200, 4
	k := newLink(t, subnet4)
	run(t, "ip ntable change name arp_cache dev %s retrans 500", linkName)
	run(t, "ip neighbour add %s lladdr 02:00:00:00:01:13 dev %s", k.neighbour(0), linkName)
	p, ctx, data := newPair(t, k), testenv.Context(t), make([]byte, 1000)
	defer p.Abort(nil)
	doomed, err := p.PeerAt(k.neighbour(0), someQP, someQPsKey)
	require.NoError(t, err)
	require.NoError(t, errors.Join(p.Send(doomed, data), p.Flush(ctx)))

	run(t, "ip neighbour del %s dev %s", k.neighbour(0), linkName)
	for range rounds {
		for range each {
			require.NoError(t, p.SendContext(ctx, doomed, data))
		}
		require.NoError(t, p.SendContext(ctx, p.live, data))
	}
	testenv.Eventually(t, func() bool { return p.arrived.Load() == rounds })
	// The QP stands still for each 64 of them that the device takes.
	assert.Less(t, p.Stats().DatagramsSent-rounds, uint64(rounds*each/3), "datagrams that went to the device for the silent host")
}
