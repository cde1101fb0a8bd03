package loop_test

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// patient is a Config whose timeouts play no part in a test.
var patient = qpactor.Config{PeerTimeout: time.Hour, StallTimeout: time.Hour}

// halfSenders connects n clients. After stop, each has sent the start of an 8 KiB message and lost its link.
func halfSenders(t *testing.T, address string, n int) (stop func()) {
	testenv.Require(t, verbs.CapSRQ|verbs.CapWaitsForReceive)
	if testenv.CanRelay(t) {
		return halfSendersOverTCP(t, address, n)
	}
	return halfSendersOverRoCE(t, address, n)
}

func halfSendersOverTCP(t *testing.T, address string, n int) (stop func()) {
	const arrives = 4 << 10
	relay, err := net.Listen("tcp", testenv.ListenAddr())
	require.NoError(t, err)
	var cutting atomic.Bool
	var forwarding, cut sync.WaitGroup
	var sockets []net.Conn
	cut.Add(n)
	forwarding.Go(func() {
		for range n {
			near, err := relay.Accept()
			if err != nil {
				return
			}
			far, err := net.Dial("tcp", address)
			if !assert.NoError(t, err) {
				return
			}
			sockets = append(sockets, near, far)
			forwarding.Go(func() { _, _ = io.Copy(near, far) })
			forwarding.Go(func() {
				defer cut.Done()
				chunk := make([]byte, 512)
				for left := arrives; left > 0; {
					got, err := near.Read(chunk)
					_, _ = far.Write(chunk[:got])
					if err != nil {
						return
					}
					if cutting.Load() {
						left -= got
					}
				}
			})
		}
	})
	clients := rig.NewLoop(t, loop.Config{})
	var conns []*qpactor.Conn
	t.Cleanup(func() {
		_ = relay.Close()
		for _, c := range conns {
			c.Abort(nil)
		}
		for _, socket := range sockets {
			_ = socket.Close()
		}
		forwarding.Wait()
	})
	for range n {
		conns = append(conns, rig.Dial(t, clients, relay.Addr().String(), patient, qpactor.Handler{}))
	}
	return func() {
		cutting.Store(true)
		for _, c := range conns {
			require.NoError(t, c.Send(make([]byte, 8<<10)))
		}
		cut.Wait()
	}
}

// halfSendersOverRoCE sends from two buffers, the second of which the device refuses when it gets there.
// The QP then fails and acknowledges nothing more, and nobody tells the CM.
func halfSendersOverRoCE(t *testing.T, address string, n int) (stop func()) {
	closing := func(c io.Closer, err error) {
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, c.Close()) })
	}
	ctx, device := testenv.Context(t), testenv.Device(t)
	channel, err := cmevents.NewChannel(testenv.Provider(t))
	closing(channel, err)
	pd, err := device.NewPD()
	closing(pd, err)
	cq, err := device.NewCQ(4*n, nil)
	closing(cq, err)
	good, err := pd.NewMR(4<<10, 0)
	closing(good, err)
	await := func(want cmevents.EventType) {
		event, err := channel.Wait(ctx)
		require.NoError(t, err)
		require.Equal(t, want, event.Type)
	}
	wire.Header{Kind: wire.Control}.Put(good.Bytes())
	var qps []*verbs.QP
	for range n {
		id, err := channel.NewID(cmevents.SpaceTCP)
		closing(id, err)
		require.NoError(t, id.ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort(address), 0))
		await(cmevents.EventAddrResolved)
		require.NoError(t, id.ResolveRoute(0))
		await(cmevents.EventRouteResolved)
		qp, err := id.NewQP(pd, verbs.QPConfig{SendCQ: cq, Limits: verbs.QPLimits{SendSGE: 2}})
		closing(qp, err)
		hello := wire.Hello{Oldest: 1, Newest: 1, Features: wire.KnownFeatures, Window: 4, FrameSize: 1024, MaxMessage: 1024}
		require.NoError(t, id.Connect(cmevents.ConnParam{PrivateData: hello.Encode()}))
		await(cmevents.EventEstablished)
		_, err = qp.PostSend(verbs.SendWR{Opcode: verbs.OpSend, SGEs: []verbs.SGE{good.SGE(0, wire.HeaderSize)}})
		require.NoError(t, err)
		qps = append(qps, qp)
	}
	return func() {
		// Package verbs would catch the wrong key before the device does.
		batch := provider.Batch{
			Sends: []provider.SendWR{{Opcode: provider.OpSend, Count: 2}},
			SGEs:  []provider.SGE{{Addr: good.Remote().Addr, Length: 4 << 10, LKey: good.LKey()}, {Addr: good.Remote().Addr, Length: 4 << 10}},
		}
		for _, qp := range qps {
			batch.Lists = append(batch.Lists, provider.List{QP: handle.Get[provider.QP](qp), Count: 1})
		}
		handle.Get[provider.Device](device).Post(&batch)
		for _, list := range batch.Lists {
			require.NoError(t, list.Err)
		}
	}
}

func TestHalfArrivedMessagesDoNotFreezeOtherConnections(t *testing.T) {
	for name, c := range map[string]struct {
		depth, holders int
		atDepth        bool
	}{
		"the queue grows":           {holders: testenv.Scale(300, 70)},
		"the queue is at its depth": {depth: 16, holders: testenv.Scale(40, 24), atDepth: true},
	} {
		t.Run(name, func(t *testing.T) {
			server, clients, config := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{}), patient
			ends, busy, idle := rig.NewRecorder(), rig.NewRecorder(), rig.NewRecorder()
			config.SharedRecvDepth = c.depth
			address := rig.Listen(t, server, config, qpactor.Handler{OnMessage: rig.Echo, OnClose: ends.Handler().OnClose})
			busyConn, idleConn := rig.Dial(t, clients, address, patient, busy.Handler()), rig.Dial(t, clients, address, patient, idle.Handler())
			stop := halfSenders(t, address, c.holders)
			testenv.Eventually(t, func() bool { return server.Stats().Opened == uint64(c.holders+2) })

			stop()
			if c.atDepth {
				testenv.Eventually(t, func() bool { return server.Stats().SharedReceivesLow > 0 })
			}
			for range 20 {
				require.NoError(t, busyConn.Send([]byte("busy")))
				testenv.Receive(t, busy.Messages)
			}
			require.NoError(t, idleConn.Send([]byte("idle")))
			testenv.Receive(t, idle.Messages)

			if !c.atDepth {
				assert.Zero(t, server.Stats().SilentPeersEnded)
				return
			}
			assert.GreaterOrEqual(t, server.Stats().SilentPeersEnded, uint64(c.depth))
			cause := testenv.Receive(t, ends.Closed)
			assert.ErrorIs(t, cause, qpactor.ErrPeerDead)
			assert.ErrorContains(t, cause, "Config.SharedRecvDepth")
		})
	}
}

func TestLargeSharedReceivesAreCappedInBytes(t *testing.T) {
	testenv.Require(t, verbs.CapSRQ|verbs.CapWaitsForReceive)
	const size = 4 << 20
	conns := testenv.Scale(32, 3)
	server, clients, got := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{}), make(chan struct{}, 1<<12)
	address := rig.Listen(t, server, qpactor.Config{RecvSize: size}, qpactor.Handler{
		OnMessage: func(*qpactor.Conn, qpactor.Message) { got <- struct{}{} },
	})
	for range conns {
		c := rig.Dial(t, clients, address, qpactor.Config{}, qpactor.Handler{})
		for range 32 {
			require.NoError(t, c.Send(nil))
		}
	}
	for range conns * 32 {
		testenv.Receive(t, got)
	}
	assert.Less(t, server.Stats().RegisteredBytes, int64(66<<20))
}

func TestAWaitOnAnotherLoopsReactorIsRefused(t *testing.T) {
	g := rig.NewGroup(t, 2, loop.Config{Inline: true})
	first, second := g.Loops()[0], g.Loops()[1]
	address, result := rig.Listen(t, first, qpactor.Config{}, qpactor.Handler{}), make(chan error, 1)
	ctx := testenv.Context(t)
	// The dial needs the first loop to accept, which is the one that would wait.
	require.NoError(t, first.Do(func() {
		_, err := qpactor.Dial(ctx, second, address, qpactor.Config{}, qpactor.Handler{})
		result <- err
	}))
	assert.ErrorContains(t, testenv.Receive(t, result), "inline callback cannot wait")
}

func TestClosingIsSeenBeforeAnyConnectionEnds(t *testing.T) {
	l, seen := rig.NewLoop(t, loop.Config{}), make(chan bool, 1)
	closing := func() bool {
		select {
		case <-l.Closing():
			return true
		default:
			return false
		}
	}
	rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{OnClose: func(*qpactor.Conn, error) { seen <- closing() }}, qpactor.Handler{})
	require.False(t, closing())
	l.BeginShutdown(context.Background())
	assert.True(t, testenv.Receive(t, seen))
}

func TestCloseSaysWhenAUsersMRKeepsTheDomainOpen(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	pd := c.QP().PD()
	mr, err := pd.NewMR(4096, 0)
	require.NoError(t, err)
	err = l.Close()
	assert.ErrorIs(t, err, syscall.EBUSY)
	assert.ErrorContains(t, err, "close the MRs")
	require.NoError(t, mr.Close())
	require.NoError(t, pd.Close())
}
