//go:build linux

package rc_test

import (
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/shm"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

// newEagerDevice makes a device whose connections ask for rings at once, and again after any
// traffic.
func newEagerDevice(t *testing.T) *soft.Device {
	t.Setenv(rc.RingsVariable, "always")
	d := softtest.NewDevice(t)
	d.RC.Rings.BusyTransfers = 1
	d.RC.Rings.BusyTime = time.Millisecond
	return d
}

// connectAnother makes one more connection on the queues of client and server.
func connectAnother(client, server *softtest.End) (newClient, newServer *softtest.End) {
	newClient, newServer = new(*client), new(*server)
	softtest.Connect(newClient, newServer)
	return newClient, newServer
}

func TestConnectionsBeyondTheCapWaitOnTCPForRoom(t *testing.T) {
	const most = 2
	eachRole(t, func(t *testing.T, capped role) {
		devices := [2]*soft.Device{newEagerDevice(t), newEagerDevice(t)}
		devices[capped].RC.Rings.Max = most
		clients, servers := softtest.NewEnd(t, devices[asClient]), softtest.NewEnd(t, devices[asServer])
		var client, server *softtest.End
		for range most {
			client, server = connectAnother(clients, servers)
			softtest.ExchangeUntil(client, server, provider.CarrierSharedMemory)
		}
		lateClient, lateServer := connectAnother(clients, servers)
		softtest.ExchangeUntil(lateClient, lateServer, provider.CarrierTCPAtLimit)
		for range 100 {
			softtest.Exchange(lateClient, lateServer)
		}
		assert.Equal(t, 2*most, softtest.MappedRings(t, os.Getpid()))

		require.NoError(t, client.ID.Disconnect())
		server.Event(provider.EventDisconnected)
		softtest.ExchangeUntil(lateClient, lateServer, provider.CarrierSharedMemory)
		assert.Equal(t, 2*most, softtest.MappedRings(t, os.Getpid()))
	})
}

func TestRingsLeaveMostDescriptorsToConnections(t *testing.T) {
	// Both ends of a connection count against the one device.
	const connections, descriptors = 3, 2 * 3 * 16
	d := newEagerDevice(t)
	var before unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &before))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: descriptors, Max: before.Max}))
	restore := func() { assert.NoError(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &before)) }
	t.Cleanup(restore)

	clients, servers := softtest.NewEnd(t, d), softtest.NewEnd(t, d)
	for range connections {
		client, server := connectAnother(clients, servers)
		softtest.ExchangeUntil(client, server, provider.CarrierSharedMemory)
	}
	client, server := connectAnother(clients, servers)
	softtest.ExchangeUntil(client, server, provider.CarrierTCPAtLimit)
	restore()
	softtest.ExchangeUntil(client, server, provider.CarrierSharedMemory)
}

func TestSparseTrafficNeverMakesAConnectionBusy(t *testing.T) {
	t.Setenv(rc.RingsVariable, "")
	d := softtest.NewDevice(t)
	d.RC.Rings.BusyTransfers = 8
	d.RC.Rings.BusyTime = time.Millisecond
	client, server := softtest.NewEnd(t, d), softtest.NewEnd(t, d)
	softtest.Connect(client, server)
	for range 20 {
		time.Sleep(2 * d.RC.Rings.BusyTime)
		softtest.Exchange(client, server)
		require.Zero(t, d.RC.RingSlots.Load())
	}
	assert.Equal(t, provider.CarrierTCPUntilBusy, server.Carrier())
}

func TestAConnectionThatEndsAtAnyStepLeavesNothing(t *testing.T) {
	d := newEagerDevice(t)
	clients, servers := softtest.NewEnd(t, d), softtest.NewEnd(t, d)
	for exchanges := range 30 {
		client, server := connectAnother(clients, servers)
		for range exchanges / 2 {
			softtest.Exchange(client, server)
		}
		ends := [2]*softtest.End{client, server}
		first, second := ends[exchanges%2], ends[1-exchanges%2]
		second.Receive(0, 8)
		first.Send(0, 8)
		first.Success()
		require.NoError(t, first.ID.Disconnect())
		second.Success()
		assert.NoError(t, second.Event(provider.EventDisconnected).Cause)
		assert.NoError(t, first.Event(provider.EventDisconnected).Cause)
	}
}

func TestEveryAddressOfLoopbackGetsRings(t *testing.T) {
	for _, c := range []struct{ listen, dial string }{
		{"127.0.0.2:0", "127.0.0.2"},
		{"0.0.0.0:0", "127.0.0.3"},
		{"[::]:0", "127.0.0.1"},
		{"[::]:0", "::ffff:127.0.0.1"},
		{"[::]:0", "::1"},
	} {
		t.Run(c.dial+" to "+c.listen, func(t *testing.T) {
			if netip.MustParseAddrPort(c.listen).Addr().Is6() {
				requireIPv6(t)
			}
			d := newEagerDevice(t)
			client, server := softtest.NewEnd(t, d), softtest.NewEnd(t, d)
			port := server.Listen(provider.SpaceTCP, c.listen).Port()
			client.Dial(netip.AddrPortFrom(netip.MustParseAddr(c.dial), port), softtest.Generous())
			server.Accept(softtest.Generous())
			client.Event(provider.EventEstablished)
			softtest.ExchangeUntil(client, server, provider.CarrierSharedMemory)
		})
	}
}

func requireIPv6(t *testing.T) {
	probe, err := net.Listen("tcp6", "[::1]:0")
	if err != nil {
		t.Skipf("this machine has no IPv6: %v", err)
	}
	require.NoError(t, probe.Close())
}

func TestAPeerWithTheFirstExtensionsNeverMeetsAStep(t *testing.T) {
	eachRole(t, func(t *testing.T, r role) {
		e := softtest.NewEnd(t, newEagerDevice(t))
		handshake := softtest.SiwRequest()
		handshake.Extension = iwarp.ExtensionVersion
		var p *softtest.Peer
		if r == asServer {
			var reply iwarp.Handshake
			p, reply = softtest.ForeignClient(t, e, handshake, softtest.Generous())
			require.EqualValues(t, iwarp.ExtensionVersion, reply.Extension)
		} else {
			p, _ = softtest.ForeignServer(t, e)
			handshake.Reply = true
			p.Write(handshake.Append(nil))
			e.Event(provider.EventEstablished)
		}
		assert.Equal(t, e.Device.Info().Capabilities, e.QP.(*rc.QP).Capabilities(), "the peer counts as soft")
		for range 50 {
			e.Send(0, 8)
			e.Success()
			p.Segment(iwarp.OpSend)
		}
		assert.Equal(t, provider.CarrierTCPOff, e.Carrier())
		p.Write(softtest.Untagged(iwarp.OpRingStep, 1, iwarp.RingStep{Kind: iwarp.RingLeave}.Append(nil)))
		assert.Equal(t, iwarp.FaultOpcode, p.Segment(iwarp.OpTerminate).Terminate())
	})
}

// A program may poll only now and then, as part of some other loop.
func TestASlowPollerFindsASocketsMessagesBesideRings(t *testing.T) {
	d := newEagerDevice(t)
	clients, servers := softtest.NewEnd(t, d), softtest.NewEnd(t, d)
	client, server := connectAnother(clients, servers)
	softtest.ExchangeUntil(client, server, provider.CarrierSharedMemory)
	t.Setenv(rc.RingsVariable, "0")
	tcpClient, tcpServer := connectAnother(clients, servers)

	pollsUntilMessage := func(from, to *softtest.End) (polls int) {
		to.Receive(0, 8)
		from.Send(0, 8)
		from.Success()
		for found := 0; found == 0; polls++ {
			time.Sleep(200 * time.Microsecond)
			var err error
			found, err = servers.CQ.Poll(make([]provider.Completion, 1))
			require.NoError(t, err)
		}
		return polls
	}
	for range 3 {
		// That is long enough for the socket to count as quiet.
		for range 70 {
			pollsUntilMessage(client, server)
		}
		assert.Less(t, pollsUntilMessage(tcpClient, tcpServer), 20)
	}
}

func TestAnEndThatNeitherReadsNorCanWriteLearnsThatThePeerHasGone(t *testing.T) {
	const size = 64 << 10
	client, server := softtest.NewEnd(t, newEagerDevice(t)), softtest.NewEnd(t, newEagerDevice(t))
	softtest.Connect(client, server)
	softtest.ExchangeUntil(client, server, provider.CarrierSharedMemory)
	// Neither end has a receive, so each holds all that it may, and then leaves its ring full.
	const messages = (rc.MaxHeldPerStream + 4*shm.RingSize) / size
	for range messages {
		client.Send(0, size)
		server.Send(0, size)
	}
	require.Eventually(t, func() bool {
		return min(client.Device.RC.HeldBytes.Load(), server.Device.RC.HeldBytes.Load()) >= rc.MaxHeldPerStream
	}, softtest.Timeout, time.Millisecond)
	require.NoError(t, client.ID.Disconnect())
	sent := 0
	for _, c := range pollAll(client) {
		if c.Status == provider.StatusSuccess {
			sent++
		}
	}
	for range messages {
		server.Success()
	}
	for range sent {
		server.Receive(0, size)
		require.EqualValues(t, size, server.Success().Length)
	}
}

// pollAll returns the completions that e has now.
func pollAll(e *softtest.End) []provider.Completion {
	completions := make([]provider.Completion, 2*softtest.Depth)
	n, err := e.CQ.Poll(completions)
	require.NoError(e.T, err)
	return completions[:n]
}
