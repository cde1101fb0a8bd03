package conformance

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// requireOnly checks that err is of that kind, and of no other that a dial can end with.
func requireOnly(t *testing.T, err, want error) {
	t.Helper()
	require.ErrorAs(t, err, new(*cmevents.Error))
	for _, kind := range []error{cmevents.ErrNoListener, cmevents.ErrRejected, cmevents.ErrUnreachable, cmevents.ErrDeviceRemoved} {
		require.Equal(t, errors.Is(want, kind), errors.Is(err, kind), "is %q %q?", err, kind)
	}
}

func requirePadded(t *testing.T, want, got []byte) {
	t.Helper()
	require.Equal(t, bytes.TrimRight(want, "\x00"), bytes.TrimRight(got, "\x00"))
}

// connectResult is the error of a dial, from the call or from its event.
func (e *end) connectResult() error {
	if err := e.id.Connect(e.param); err != nil {
		return err
	}
	return e.nextEvent().Err
}

func TestAConnectionFromBindToDisconnect(t *testing.T) {
	for name, c := range map[string]struct{ bind, dial netip.Addr }{
		"IPv4":     {testenv.Host(), testenv.Host()},
		"IPv6":     {testenv.Host6(), testenv.Host6()},
		"mapped":   {testenv.Host(), netip.AddrFrom16(testenv.Host().As16())},
		"wildcard": {netip.IPv4Unspecified(), testenv.Host()},
	} {
		t.Run(name, func(t *testing.T) {
			if c.bind.Is6() {
				testenv.RequireIPv6(t)
			}
			client, server := newEnd(t), newEnd(t)
			listener := server.listen(cmevents.SpaceTCP, c.bind)
			port := listener.LocalAddr().Port()
			require.NotZero(t, port)
			assert.Equal(t, c.bind.IsUnspecified(), listener.Device() == nil)
			assert.False(t, listener.RemoteAddr().IsValid())

			client.dial(netip.AddrPortFrom(c.dial, port))
			assert.Same(t, listener, server.takeRequest().Listener)
			server.accept(client)
			for _, e := range []*end{client, server} {
				assert.Same(t, e.device, e.id.Device())
				assert.EqualValues(t, 1, e.id.Port())
				assert.Equal(t, verbs.StateRTS, e.attr().State)
			}
			assert.Equal(t, netip.AddrPortFrom(c.dial.Unmap(), port), client.id.RemoteAddr())
			assert.Equal(t, client.id.RemoteAddr(), server.id.LocalAddr())
			assert.Equal(t, client.id.LocalAddr(), server.id.RemoteAddr())

			require.NoError(t, listener.Close())
			client.sendTo(server, "outlives the listener")
			require.NoError(t, server.id.NotifyEstablished())

			client.postRecv(1, nil)
			server.postRecv(2, nil)
			require.NoError(t, client.id.Disconnect())
			assert.Same(t, server.id, server.expect(cmevents.EventDisconnected).ID)
			require.NoError(t, server.id.Disconnect())
			client.expect(cmevents.EventDisconnected)
			require.NoError(t, client.id.Disconnect())
			client.fails(1, verbs.StatusFlushed)
			server.fails(2, verbs.StatusFlushed)
		})
	}
}

func TestClosingAConnectedIDDisconnectsThePeer(t *testing.T) {
	client, server := connected(t)
	require.NoError(t, errors.Join(client.qp.Close(), client.id.Close()))
	assert.Equal(t, cmevents.EventDisconnected, server.nextEvent().Type)
}

func TestPrivateDataUpToItsLimits(t *testing.T) {
	for _, space := range []cmevents.PortSpace{cmevents.SpaceTCP, cmevents.SpaceUDP} {
		for _, answer := range []string{"accept", "reject"} {
			t.Run(space.String()+"/"+answer, func(t *testing.T) {
				if space == cmevents.SpaceUDP {
					testenv.Require(t, verbs.CapUD)
				}
				client, server := newEnd(t), newEnd(t)
				client.id = client.newID(space)
				client.resolve(server.listen(space, testenv.Host()).LocalAddr())
				client.newQP()
				limits := client.id.PrivateDataLimits()
				requireLimit(t, client.id.Connect(cmevents.ConnParam{PrivateData: make([]byte, limits.Connect+1)}), "private data", limits.Connect)
				require.NoError(t, client.id.Connect(cmevents.ConnParam{PrivateData: pattern(limits.Connect, 1)}))
				assert.Equal(t, pattern(limits.Connect, 1), server.takeRequest().PrivateData)

				if answer == "accept" {
					requireLimit(t, server.id.Accept(cmevents.ConnParam{PrivateData: make([]byte, 256)}), "private data", limits.Accept)
					server.param.PrivateData = pattern(limits.Accept, 2)
					assert.Equal(t, server.param.PrivateData, server.accept(client).PrivateData)
					return
				}
				requireLimit(t, server.id.Reject(make([]byte, limits.Reject+1)), "private data", limits.Reject)
				require.NoError(t, server.id.Reject(pattern(limits.Reject, 3)))
				err := client.nextEvent().Err
				requireOnly(t, err, cmevents.ErrRejected)
				var rejection *cmevents.RejectError
				require.ErrorAs(t, err, &rejection)
				assert.Equal(t, cmevents.RejectByApplication, rejection.Reason)
				assert.Equal(t, pattern(limits.Reject, 3), rejection.PrivateData)
			})
		}
	}
}

func TestDepthsAreNegotiated(t *testing.T) {
	client, server := newEnd(t), newEnd(t)
	client.resolve(server.listen(cmevents.SpaceTCP, testenv.Host()).LocalAddr())
	assert.ErrorContains(t, client.id.Connect(client.param), "no QP")
	client.newQP()
	requireLimit(t, client.id.Connect(cmevents.ConnParam{RetryCount: 8}), "RetryCount", 7)
	requireLimit(t, client.id.Connect(cmevents.ConnParam{InitiatorDepth: 1000}), "InitiatorDepth", min(254, client.device.Info().MaxInitiatorDepth))
	require.NoError(t, client.id.Connect(cmevents.ConnParam{InitiatorDepth: 5, ResponderResources: 3, PrivateData: []byte("short")}))

	request := server.takeRequest()
	requirePadded(t, []byte("short"), request.PrivateData)
	assert.Equal(t, [2]int{5, 3}, [2]int{request.Conn.ResponderResources, request.Conn.InitiatorDepth})
	server.param = cmevents.ConnParam{ResponderResources: 9, InitiatorDepth: 2}
	granted := server.accept(client).Conn
	assert.Equal(t, [2]int{2, 5}, [2]int{granted.ResponderResources, granted.InitiatorDepth})
}

func TestRefusalsWithoutData(t *testing.T) {
	for name, refuse := range map[string]func(*cmevents.ID) error{
		"reject":           func(id *cmevents.ID) error { return id.Reject(nil) },
		"close unanswered": (*cmevents.ID).Close,
	} {
		t.Run(name, func(t *testing.T) {
			client, server := newEnd(t), newEnd(t)
			listener := server.listen(cmevents.SpaceTCP, testenv.Host())
			client.dial(listener.LocalAddr())
			require.NoError(t, refuse(server.takeRequest().ID))
			event := client.nextEvent()
			assert.Equal(t, cmevents.EventRejected, event.Type)
			requireOnly(t, event.Err, cmevents.ErrRejected)
			assert.ErrorContains(t, event.Err, listener.LocalAddr().String())
			assert.ErrorContains(t, listener.Reject(nil), "not its Listener")
		})
	}
}

func TestClosingAListenerRefusesItsUnfetchedRequests(t *testing.T) {
	client, server := newEnd(t), newEnd(t)
	listener := server.listen(cmevents.SpaceTCP, testenv.Host())
	client.dial(listener.LocalAddr())
	require.True(t, readable(t, server.events.FD(), true))
	require.NoError(t, listener.Close())
	assert.Error(t, client.nextEvent().Err)
	assert.NoError(t, server.events.Close())
}

func TestNobodyListens(t *testing.T) {
	client, addr := newEnd(t), testenv.ClosedAddr(t)
	client.resolve(addr)
	client.newQP()
	err := client.connectResult()
	requireOnly(t, err, cmevents.ErrNoListener)
	assert.ErrorIs(t, err, syscall.ECONNREFUSED)
	assert.ErrorContains(t, err, "connect to "+addr.String()+": nobody listens")
}

func TestADialToASilentAddressCanBeAbandoned(t *testing.T) {
	skipOnDriver(t, "siw", "blocks in Connect until its TCP handshake ends")
	testenv.CheckLeaks(t)
	silent, client := testenv.SilentAddr(t), newEnd(t)
	client.dial(silent)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, errOf(client.events.Wait(ctx)), context.DeadlineExceeded)
	assert.NoError(t, errors.Join(client.qp.Close(), client.id.Close(), client.events.Close()))
}

func TestWrongAddressesNameTheirCause(t *testing.T) {
	e := newEnd(t)
	bind := func(addr netip.AddrPort) error { return e.newID(cmevents.SpaceTCP).Bind(addr) }
	taken := e.listen(cmevents.SpaceTCP, testenv.Host()).LocalAddr()
	for _, addr := range []netip.AddrPort{taken, netip.AddrPortFrom(netip.IPv4Unspecified(), taken.Port())} {
		assert.ErrorIs(t, bind(addr), syscall.EADDRINUSE)
		assert.ErrorContains(t, bind(addr), "the port is in use")
	}

	// Binding sends nothing.
	err := bind(netip.MustParseAddrPort("203.0.113.77:7471"))
	assert.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
	assert.ErrorContains(t, err, "no RDMA device has that address")
	assert.ErrorContains(t, err, testenv.Host().String())
	assert.ErrorIs(t, bind(netip.AddrPort{}), syscall.EINVAL)

	if !e.device.Info().Capabilities.Has(verbs.CapLoopbackAddress) {
		loopback := netip.MustParseAddrPort("127.0.0.1:7471")
		assert.ErrorContains(t, bind(loopback), "loopback")
		err = e.newID(cmevents.SpaceTCP).ResolveAddr(netip.AddrPort{}, loopback, 0)
		assert.ErrorIs(t, err, cmevents.ErrAddrNotResolved)
		assert.ErrorContains(t, err, testenv.Host().String())
	}
}

func TestStepsOutOfOrderSayWhatComesFirst(t *testing.T) {
	e := newEnd(t)
	id := e.newID(cmevents.SpaceTCP)
	assert.Nil(t, id.Device())
	assert.ErrorContains(t, id.ResolveRoute(0), "after EventAddrResolved")
	assert.ErrorContains(t, id.Connect(e.param), "after EventRouteResolved")
	assert.ErrorContains(t, errOf(id.NewQP(e.pd, e.config)), "once it has a device")
	assert.ErrorContains(t, id.Disconnect(), "not connected")
	assert.ErrorContains(t, id.Accept(e.param), "connect request")
	require.NoError(t, id.Bind(anyPort(testenv.Host())))
	assert.ErrorContains(t, id.Bind(anyPort(testenv.Host())), "bound once")
	own(id.NewQP(e.pd, e.config)).in(t)
	assert.ErrorContains(t, errOf(id.NewQP(e.pd, e.config)), "one QP")
	assert.ErrorContains(t, errOf(e.events.NewID(7)), "unknown port space")
}

// connectedWithoutOwning connects a client whose id is given its QP in ConnParam.
func connectedWithoutOwning(t testing.TB) (client, server *end) {
	client, server = manualEnd(t), newEnd(t)
	step := func(state verbs.QPState) {
		attr, mask, err := client.id.QPAttr(state)
		require.NoError(t, err)
		require.NoError(t, client.qp.Modify(attr, mask))
	}
	client.resolve(server.listen(cmevents.SpaceTCP, testenv.Host()).LocalAddr())
	step(verbs.StateInit)
	require.NoError(t, client.id.Connect(cmevents.ConnParam{QP: client.qp}))
	server.takeRequest()
	server.newQP()
	require.NoError(t, server.id.Accept(server.param))
	if isIWARP(t) {
		client.expect(cmevents.EventEstablished)
	} else {
		assert.Equal(t, server.qp.Number(), client.expect(cmevents.EventConnectResponse).Conn.QPNumber)
		step(verbs.StateInit)
		step(verbs.StateRTR)
		step(verbs.StateRTS)
		require.NoError(t, client.id.Establish())
	}
	server.expect(cmevents.EventEstablished)
	return client, server
}

func TestAQPThatTheIDDoesNotOwn(t *testing.T) {
	client, server := connectedWithoutOwning(t)
	client.sendTo(server, "by hand")
}
