package qpactor_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

type (
	udConfig  = qpactor.EndpointConfig
	udHandler = qpactor.EndpointHandler
)

func udLoop(t testing.TB, config loop.Config) *loop.Loop {
	t.Helper()
	testenv.Require(t, verbs.CapUD)
	return rig.NewTidyLoop(t, config)
}

func eachUDDispatch(t *testing.T, test func(t *testing.T, l *loop.Loop)) {
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) { test(t, udLoop(t, config)) })
}

func echoDatagram(e *qpactor.Endpoint, d qpactor.Datagram) {
	if err := e.Send(d.From, d.Data); err != nil {
		e.Abort(err)
	}
}

// udRecorder keeps what an endpoint's callbacks were given.
type udRecorder struct {
	datagrams chan qpactor.Datagram
	events    chan cmevents.Event
	Closed    chan error
}

func newUDRecorder() *udRecorder {
	return &udRecorder{make(chan qpactor.Datagram, 1<<12), make(chan cmevents.Event, 1<<12), make(chan error, 1<<12)}
}

func (r *udRecorder) Handler() udHandler {
	return udHandler{
		OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) {
			d.Data = bytes.Clone(d.Data)
			r.datagrams <- d
		},
		OnCMEvent: func(_ *qpactor.Endpoint, event cmevents.Event) { r.events <- event },
		OnClose:   func(_ *qpactor.Endpoint, err error) { r.Closed <- err },
	}
}

func TestEndpointEchoesEverySize(t *testing.T) {
	eachUDDispatch(t, func(t *testing.T, l *loop.Loop) {
		got := newUDRecorder()
		e := rig.DialEndpoint(t, l, rig.ListenEndpoints(t, l, udConfig{}, udHandler{OnDatagram: echoDatagram}), udConfig{}, got.Handler())
		for _, size := range []int{0, 1, 63, 64, 65, 513, e.MTU() - 1, e.MTU()} {
			require.NoError(t, e.Send(e.Peer(), testenv.Pattern(size, size)))
			d := testenv.Receive(t, got.datagrams)
			assert.Equal(t, testenv.Pattern(size, size), d.Data)
			assert.Equal(t, e.Peer(), d.From)
			assert.False(t, d.HasImmediate)
		}
		require.NoError(t, e.Flush(testenv.Context(t)))
		stats := e.Stats()
		assert.EqualValues(t, 8, stats.DatagramsSent)
		assert.Equal(t, stats.BytesSent, stats.BytesReceived)
		assert.EqualValues(t, 1, stats.HandlesMade)
	})
}

func TestEndpointPeers(t *testing.T) {
	for name, host := range map[string]netip.Addr{"IPv4": testenv.Host(), "IPv6": testenv.Host6()} {
		t.Run(name, func(t *testing.T) {
			if host.Is6() {
				testenv.RequireIPv6(t)
			}
			l, got := udLoop(t, loop.Config{}), newUDRecorder()
			config := udConfig{LocalAddr: host, TOS: 32}
			a, b := rig.OpenEndpoint(t, l, config, udHandler{}), rig.OpenEndpoint(t, l, config, got.Handler())
			require.NoError(t, a.SendImmediate(rig.PeerOf(t, a, b), []byte("hi"), 0x01020304))
			d := testenv.Receive(t, got.datagrams)
			assert.Equal(t, "hi", string(d.Data))
			assert.True(t, d.HasImmediate)
			assert.EqualValues(t, 0x01020304, d.Immediate)
			assert.Equal(t, host, d.From.Addr())
			assert.Equal(t, a.QPNumber(), d.From.QPNumber)
			assert.Equal(t, cmevents.DefaultQKey, d.From.QKey)
			assert.Equal(t, rig.PeerOf(t, b, a), d.From)

			ln, err := a.Listen(0)
			require.NoError(t, err)
			resolved, _, err := b.Resolve(testenv.Context(t), ln.Addr().String(), nil)
			require.NoError(t, err)
			assert.Equal(t, d.From, resolved)

			require.NoError(t, a.Close())
			testenv.Receive(t, ln.Done())
			assert.ErrorIs(t, ln.Err(), net.ErrClosed)
		})
	}
}

func TestEndpointRequests(t *testing.T) {
	for _, perRequest := range []bool{false, true} {
		t.Run("per request "+strconv.FormatBool(perRequest), func(t *testing.T) {
			l, server := udLoop(t, loop.Config{}), newUDRecorder()
			handler := server.Handler()
			handler.OnRequest = func(r *qpactor.EndpointRequest) {
				assert.Equal(t, testenv.Host(), r.RemoteAddr().Addr())
				switch string(bytes.TrimRight(r.PrivateData(), "\x00")) {
				case "friend":
					_, err := r.Accept(make([]byte, 137))
					assert.ErrorAs(t, err, new(*verbs.LimitError))
					_, err = r.Accept([]byte("welcome"))
					assert.NoError(t, err)
					assert.Error(t, r.Reject(nil))
				case "foe":
					assert.NoError(t, r.Reject([]byte("go away")))
				}
			}
			address := rig.ListenEndpoints(t, l, udConfig{PerRequest: perRequest}, handler)

			client := newUDRecorder()
			first := rig.DialEndpoint(t, l, address, udConfig{PrivateData: []byte("friend")}, client.Handler())
			assert.Equal(t, "welcome", string(bytes.TrimRight(first.PrivateData(), "\x00")))
			for _, want := range []cmevents.EventType{cmevents.EventAddrResolved, cmevents.EventRouteResolved, cmevents.EventEstablished} {
				event := testenv.Receive(t, client.events)
				assert.Equal(t, want, event.Type)
				assert.Same(t, first.ID(), event.ID)
			}
			assert.Equal(t, cmevents.EventConnectRequest, testenv.Receive(t, server.events).Type)
			second := rig.DialEndpoint(t, l, address, udConfig{PrivateData: []byte("friend")}, udHandler{})
			assert.Equal(t, perRequest, first.Peer() != second.Peer())
			require.NoError(t, second.Send(second.Peer(), []byte("x")))
			assert.Equal(t, second.QPNumber(), testenv.Receive(t, server.datagrams).From.QPNumber)

			_, _, err := first.Resolve(testenv.Context(t), address, []byte("foe"))
			rejection, ok := errors.AsType[*cmevents.RejectError](err)
			require.True(t, ok, "%v", err)
			assert.Equal(t, "go away", string(bytes.TrimRight(rejection.PrivateData, "\x00")))
			for range 2 {
				testenv.Receive(t, client.events)
			}
			assert.Equal(t, cmevents.EventUnreachable, testenv.Receive(t, client.events).Type)

			_, err = qpactor.DialEndpoint(testenv.Context(t), l, address, udConfig{}, client.Handler())
			assert.ErrorIs(t, err, cmevents.ErrRejected, "a request that is not answered")
			require.NoError(t, l.Close())
			assert.Len(t, client.Closed, 1)
			assert.Len(t, server.Closed, map[bool]int{false: 1, true: 2}[perRequest])
			assert.EqualValues(t, 2, l.Stats().Refused)
		})
	}
}

func TestEndpointsWithNoAddressGiven(t *testing.T) {
	if !testenv.InGuest() {
		t.Skip("it would be reachable from beyond loopback")
	}
	l, got := udLoop(t, loop.Config{}), newUDRecorder()
	ln, err := qpactor.ListenEndpoints(l, ":0", udConfig{}, udHandler{OnDatagram: echoDatagram})
	require.NoError(t, err)
	e, err := qpactor.OpenEndpoint(l, udConfig{}, got.Handler())
	require.NoError(t, err)
	assert.Equal(t, testenv.Host(), e.LocalAddr())
	peer, _, err := e.Resolve(testenv.Context(t), netip.AddrPortFrom(testenv.Host(), ln.Addr().Port()).String(), nil)
	require.NoError(t, err)
	require.NoError(t, e.Send(peer, nil))
	assert.Equal(t, peer, testenv.Receive(t, got.datagrams).From)
}

func TestEndpointInIPoIBSpace(t *testing.T) {
	l, got := udLoop(t, loop.Config{}), newUDRecorder()
	config := udConfig{Space: cmevents.SpaceIPoIB}
	ln, err := qpactor.ListenEndpoints(l, testenv.ListenAddr(), config, udHandler{OnDatagram: echoDatagram})
	if err != nil && testenv.InGuest() {
		assert.ErrorContains(t, err, "InfiniBand link")
		return
	}
	require.NoError(t, err)
	e := rig.DialEndpoint(t, l, ln.Addr().String(), config, got.Handler())
	require.NoError(t, e.Send(e.Peer(), []byte("x")))
	assert.Equal(t, e.Peer(), testenv.Receive(t, got.datagrams).From)
	assert.Equal(t, cmevents.SpaceIPoIB, e.ID().Space())
}

func TestEndpointDialFailures(t *testing.T) {
	l := udLoop(t, loop.Config{})
	ln, err := qpactor.ListenEndpoints(l, testenv.ListenAddr(), udConfig{}, udHandler{})
	require.NoError(t, err)
	require.NoError(t, ln.Close())
	_, err = qpactor.DialEndpoint(testenv.Context(t), l, ln.Addr().String(), udConfig{}, udHandler{})
	assert.ErrorIs(t, err, cmevents.ErrNoListener)

	asked, release := make(chan struct{}, 8), make(chan struct{})
	defer close(release)
	slow := rig.ListenEndpoints(t, l, udConfig{}, udHandler{OnRequest: func(*qpactor.EndpointRequest) {
		asked <- struct{}{}
		<-release
	}})
	ctx, cancel := context.WithCancel(t.Context())
	go func() { <-asked; cancel() }()
	_, err = qpactor.DialEndpoint(ctx, l, slow, udConfig{}, udHandler{})
	assert.ErrorIs(t, err, context.Canceled)
	_, err = qpactor.DialEndpoint(t.Context(), l, slow, udConfig{HandshakeTimeout: 50 * time.Millisecond}, udHandler{})
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.ErrorContains(t, err, "HandshakeTimeout")
	_, err = qpactor.DialEndpoint(t.Context(), l, slow, udConfig{PrivateData: make([]byte, 181)}, udHandler{})
	assert.ErrorAs(t, err, new(*verbs.LimitError))
	assert.EqualValues(t, 4, l.Stats().FailedDials)
}

func TestEndpointListenerLimits(t *testing.T) {
	l, server := udLoop(t, loop.Config{}), newUDRecorder()
	opened := make(chan *qpactor.Endpoint, 2)
	address := rig.ListenEndpoints(t, l, udConfig{PerRequest: true, MaxEndpoints: 1}, udHandler{
		OnOpen: func(e *qpactor.Endpoint) { opened <- e }, OnClose: server.Handler().OnClose,
	})
	rig.DialEndpoint(t, l, address, udConfig{}, udHandler{})
	_, err := qpactor.DialEndpoint(testenv.Context(t), l, address, udConfig{}, udHandler{})
	assert.ErrorIs(t, err, cmevents.ErrRejected)
	require.NoError(t, testenv.Receive(t, opened).Close())
	require.NoError(t, testenv.Receive(t, server.Closed))
	// An endpoint counts against the limit until its OnClose has returned.
	testenv.Eventually(t, func() bool { return l.Stats().Endpoints == 1 })
	rig.DialEndpoint(t, l, address, udConfig{}, udHandler{})

	idle := newUDRecorder()
	rig.DialEndpoint(t, l, rig.ListenEndpoints(t, l, udConfig{PerRequest: true, IdleTimeout: 20 * time.Millisecond}, idle.Handler()), udConfig{}, udHandler{})
	assert.ErrorIs(t, testenv.Receive(t, idle.Closed), qpactor.ErrIdle)
}

func TestEndpointRefusesBadInput(t *testing.T) {
	l := udLoop(t, loop.Config{})
	e := rig.OpenEndpoint(t, l, udConfig{}, udHandler{})
	self := rig.PeerOf(t, e, e)
	err := e.Send(self, make([]byte, e.MTU()+1))
	assert.ErrorIs(t, err, qpactor.ErrTooLarge)
	assert.ErrorContains(t, err, strconv.Itoa(e.MTU()+1))
	assert.ErrorContains(t, err, strconv.Itoa(e.MTU()))
	assert.ErrorIs(t, e.Send(qpactor.Peer{}, nil), syscall.EINVAL)
	assert.ErrorIs(t, e.SendBuffer(self, qpactor.Buffer{}), qpactor.ErrReleased)
	_, err = e.PeerAt(testenv.Host(), 1<<24, 0)
	assert.ErrorIs(t, err, syscall.EINVAL)
	_, err = e.PeerAt(netip.Addr{}, 17, 0)
	assert.ErrorIs(t, err, syscall.EINVAL)
	assert.Zero(t, e.Stats().Queued)

	for _, config := range []udConfig{{RecvDepth: -1}, {SendDepth: 1 << 30}, {MaxHandles: -1}, {Space: cmevents.SpaceTCP}} {
		config.LocalAddr = testenv.Host()
		_, err := qpactor.OpenEndpoint(l, config, udHandler{})
		assert.ErrorContains(t, err, "Config.")
		_, err = qpactor.ListenEndpoints(l, testenv.ListenAddr(), config, udHandler{})
		assert.ErrorContains(t, err, "Config.")
	}
}

func TestEndpointOnDeviceWithoutUD(t *testing.T) {
	if testenv.Device(t).Info().Capabilities.Has(verbs.CapUD) {
		t.Skip("the device has UD")
	}
	l := rig.NewLoop(t, loop.Config{})
	_, opened := qpactor.OpenEndpoint(l, udConfig{LocalAddr: testenv.Host()}, udHandler{})
	_, defaulted := qpactor.OpenEndpoint(l, udConfig{}, udHandler{})
	_, listened := qpactor.ListenEndpoints(l, ":0", udConfig{}, udHandler{})
	_, dialled := qpactor.DialEndpoint(testenv.Context(t), l, testenv.Host().String()+":7174", udConfig{}, udHandler{})
	for _, err := range []error{opened, defaulted, listened, dialled} {
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "datagrams (UD)")
	}
}

func TestEndpointServesAThousandPeers(t *testing.T) {
	const peers = 1000
	l := udLoop(t, loop.Config{})
	seen := map[qpactor.Peer]bool{}
	server := rig.OpenEndpoint(t, l, udConfig{}, udHandler{OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
		seen[d.From] = true
		echoDatagram(e, d)
	}})
	qpactor.SetHandleLife(server, time.Hour)
	ln, err := server.Listen(0)
	require.NoError(t, err)
	replies, small := make(chan [2]uint32, peers), udConfig{RecvDepth: 2, SendDepth: 2}
	handler := udHandler{OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
		replies <- [2]uint32{e.QPNumber(), binary.BigEndian.Uint32(d.Data)}
	}}
	for i := range peers {
		var e *qpactor.Endpoint
		// Under emulation a dial takes too long for every peer to make one.
		if i%testenv.Scale(1, 20) == 0 {
			e = rig.DialEndpoint(t, l, ln.Addr().String(), small, handler)
		} else {
			e = rig.OpenEndpoint(t, l, small, handler)
		}
		require.NoError(t, e.Send(rig.PeerOf(t, e, server), binary.BigEndian.AppendUint32(nil, e.QPNumber())))
		reply := testenv.Receive(t, replies)
		require.Equal(t, reply[0], reply[1])
	}
	assert.Equal(t, peers+1, l.Stats().Endpoints)
	assert.Equal(t, 1, server.Stats().Handles, "peers at one address share a handle")
	require.NoError(t, l.Shutdown(testenv.Context(t)))
	assert.Len(t, seen, peers)
}

func TestEndpointWithMorePathsThanHandles(t *testing.T) {
	const paths, handles, rounds = 12, 3, 10
	l, got := udLoop(t, loop.Config{}), newUDRecorder()
	sender := rig.OpenEndpoint(t, l, udConfig{MaxHandles: handles}, udHandler{})
	var peers []qpactor.Peer
	for i := range paths {
		// Where there is just one address, paths that differ in their hop limit need handles of their own too.
		config := udConfig{}
		if testenv.Device(t).Info().Capabilities.Has(verbs.CapLoopbackAddress) {
			config.LocalAddr = netip.AddrFrom4([4]byte{127, 0, 0, byte(i + 1)})
		}
		peer := rig.PeerOf(t, sender, rig.OpenEndpoint(t, l, config, got.Handler()))
		peer.Path.HopLimit += uint8(i)
		peers = append(peers, peer)
	}
	for round := range rounds {
		for i, peer := range peers {
			require.NoError(t, sender.Send(peer, append([]byte{byte(i), byte(round)}, testenv.Pattern(i, 100)...)))
		}
	}
	var next [paths]byte
	for range paths * rounds {
		data := testenv.Receive(t, got.datagrams).Data
		assert.Equal(t, next[data[0]], data[1])
		assert.Equal(t, testenv.Pattern(int(data[0]), 100), data[2:])
		next[data[0]]++
		assert.LessOrEqual(t, sender.Stats().Handles, handles)
	}
	require.NoError(t, sender.Flush(testenv.Context(t)))
	assert.Greater(t, sender.Stats().HandlesMade, uint64(paths))
}

func TestEndpointBuffers(t *testing.T) {
	l, kept := udLoop(t, loop.Config{}), make(chan qpactor.Buffer, 64)
	var stale atomic.Pointer[qpactor.Datagram]
	receiver := rig.OpenEndpoint(t, l, udConfig{RecvDepth: 4}, udHandler{OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) {
		stale.Store(&d)
		kept <- d.Retain()
	}})
	got := newUDRecorder()
	sender := rig.OpenEndpoint(t, l, udConfig{}, got.Handler())
	var buffers []qpactor.Buffer
	for i := range 20 {
		b, err := sender.Memory().NewBuffer(50 * i)
		require.NoError(t, err)
		copy(b.Bytes(), testenv.Pattern(i, 50*i))
		require.Error(t, sender.SendBuffer(qpactor.Peer{}, b))
		require.NoError(t, sender.SendBuffer(rig.PeerOf(t, sender, receiver), b), "a refused buffer is still the caller's")
		assert.False(t, b.Release())
		buffers = append(buffers, testenv.Receive(t, kept))
	}
	for i, b := range buffers {
		require.NoError(t, receiver.SendBuffer(rig.PeerOf(t, receiver, sender), b))
		assert.Equal(t, testenv.Pattern(i, 50*i), testenv.Receive(t, got.datagrams).Data)
	}
	require.NoError(t, l.Close())
	assert.Panics(t, func() { stale.Load().Retain() })
}
