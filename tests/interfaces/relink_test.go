//go:build linux

package interfaces

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"os"
	"os/signal"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMembersAreToldAndCarryOnWhenTheirInterfaceIsMadeAgain(t *testing.T) {
	// RoCEv2 has only IPv4 groups.
	for _, c := range []struct{ subnet, group string }{{subnet4, group4}, {subnet6, group6}}[:testenv.Scale(2, 1)] {
		t.Run(c.group, func(t *testing.T) {
			testenv.CheckLeaks(t)
			k := newLink(t, c.subnet)
			l := rig.NewTidyLoop(t, loop.Config{})
			publisher, subscriber := join(t, l, k.addr, c.group, mcast.JoinConfig{SendOnly: true}), join(t, l, k.addr, c.group, mcast.JoinConfig{})
			requireHeard(t, publisher, subscriber, "before")
			for _, word := range []string{"once", "twice"} {
				losses, rejoins := subscriber.losses.Load(), subscriber.rejoins.Load()
				k.delete()
				testenv.Eventually(t, func() bool { return subscriber.losses.Load() > losses }, "OnGroupError")
				k.restore()
				requireHeard(t, publisher, subscriber, word)
				assert.Greater(t, subscriber.rejoins.Load(), rejoins)
			}
		})
	}
}

func TestMembersCarryOnByTheInterfaceThatIsUpWhenTwoHaveTheirAddress(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("the standby interface belongs to no device")
	}
	k := newLink(t, subnet4)
	l := rig.NewTidyLoop(t, loop.Config{})
	publisher, subscriber := join(t, l, k.addr, group4, mcast.JoinConfig{SendOnly: true}), join(t, l, k.addr, group4, mcast.JoinConfig{})
	p := newPair(t, k)
	run(t, "ip link add far1 up type veth peer name standby0")
	t.Cleanup(func() { run(t, "ip link del standby0") })
	run(t, "ip link set standby0 up")
	run(t, "ip address add %s dev standby0", k.prefix)

	// An IPv4 address stays on an interface that is down.
	k.setDown()
	testenv.Eventually(t, func() bool { return subscriber.rejoins.Load() > 0 }, "OnRejoin")
	requireHeard(t, publisher, subscriber, "by the standby")
	repeatUntil(t, "an endpoint sends nothing", func() bool { return p.Send(p.live, nil) == nil && p.arrived.Load() > 0 })
}

func TestListenersOnALinkLocalAddressCarryOnWhenItsInterfaceIsMadeAgain(t *testing.T) {
	testenv.CheckLeaks(t)
	k := newLink(t, "fe80::113/64")
	l := rig.NewLoop(t, loop.Config{})
	s := listen(t, l, k.addr.WithZone(linkName))
	k.delete()
	k.restore()
	dial(t, l, s).requireServed(t, "hello")
}

// selfDiallerMain connects to its own listener, prints which device has served it, and does so
// again at each SIGUSR1. It is silent in between, because Soft-RoCE's connection manager stops for
// good if it has to send from an address that has just been removed.
func selfDiallerMain() {
	again := make(chan os.Signal, 1)
	signal.Notify(again, syscall.SIGUSR1)
	l, err := loop.New(loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	ln, err := qpactor.Listen(l, os.Args[1]+":0", qpactor.Config{}, qpactor.Handler{})
	if err != nil {
		log.Fatal(err)
	}
	for {
		fmt.Println("served on", visit(l, ln))
		<-again
	}
}

// visit dials a listener of l until it answers, and returns the device once both ends have closed.
func visit(l *loop.Loop, ln *qpactor.Listener) (device *verbs.Device) {
	config := qpactor.Config{HandshakeTimeout: testenv.Timeout() / 20}
	tick := time.Tick(100 * time.Millisecond)
	for device == nil {
		<-tick
		if c, err := qpactor.Dial(context.Background(), l, ln.Addr().String(), config, qpactor.Handler{}); err == nil {
			device = c.ID().Device()
			_ = c.Close() // The loop's count shows whether it has worked.
		}
	}
	for l.Stats().Conns > 0 {
		<-tick
	}
	return device
}

func TestAListenerFollowsItsAddressToAnotherDevice(t *testing.T) {
	testenv.RequireGuest(t)
	k, first := newLink(t, subnet4), testenv.Device(t).String()
	second, netdev, _ := testenv.AddDevice(t)
	child := testenv.Start(t, "self-dialler", k.addr.String())
	child.WaitFor("served on " + first)
	k.removeAddress()
	run(t, "ip address add %s dev %s", k.prefix, netdev)
	require.NoError(t, child.Process.Signal(syscall.SIGUSR1))
	child.WaitFor("served on " + second)
}

func TestAnEndpointOnALinkLocalAddressEndsWithItsInterface(t *testing.T) {
	k, closed := newLink(t, "fe80::113/64"), make(chan error, 1)
	config := qpactor.EndpointConfig{LocalAddr: k.addr.WithZone(linkName), RecvDepth: 16}
	rig.OpenEndpoint(t, rig.NewLoop(t, loop.Config{}), config, qpactor.EndpointHandler{OnClose: func(_ *qpactor.Endpoint, err error) { closed <- err }})
	k.delete()
	require.ErrorIs(t, testenv.Receive(t, closed), syscall.EADDRNOTAVAIL)
}

func TestEndpointsStayInTheNamespaceOfTheThreadThatOpenedThem(t *testing.T) {
	newLink(t, subnet4)
	l := rig.NewTidyLoop(t, loop.Config{})
	outside := join(t, l, testenv.Host(), group4, mcast.JoinConfig{})
	t.Run("inside", func(t *testing.T) {
		testenv.EnterNetworkNamespace(t)
		own := netip.MustParseAddr("198.51.100.1")
		// A child process starts in the namespace of the thread that makes it.
		run(t, "ip address add %s/32 dev lo", own)
		inside := join(t, l, testenv.Host(), group4, mcast.JoinConfig{})
		requireHeard(t, inside, inside, "private")
		assert.Zero(t, outside.Endpoint().Stats().DatagramsReceived)

		heard := make(chan netip.Addr, 1)
		ln, err := qpactor.ListenEndpoints(l, netip.AddrPortFrom(own, 0).String(), qpactor.EndpointConfig{}, qpactor.EndpointHandler{
			OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { heard <- d.From.Addr() },
		})
		require.NoError(t, err)
		e := rig.DialEndpoint(t, l, ln.Addr().String(), qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
		require.NoError(t, e.Send(e.Peer(), nil))
		assert.Equal(t, own, testenv.Receive(t, heard))
	})
}
