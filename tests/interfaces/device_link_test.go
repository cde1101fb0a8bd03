//go:build linux

package interfaces

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// publisherMain publishes to itself until its endpoint ends, and prints what becomes of each datagram.
func publisherMain() {
	l, err := loop.New(loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	closed := make(chan error, 1)
	e, err := mcast.Open(l, mcast.Config{LocalAddr: netip.MustParsePrefix(subnet4).Addr(), RecvDepth: 16}, mcast.Handler{
		OnDatagram:  func(*mcast.Endpoint, mcast.Datagram) { fmt.Println("heard") },
		OnSendError: func(_ *mcast.Endpoint, _ qpactor.Peer, err error) { fmt.Println("unsent:", err) },
		OnClose:     func(_ *mcast.Endpoint, err error) { closed <- err },
	})
	if err != nil {
		log.Fatal(err)
	}
	g, err := e.Join(context.Background(), group4, mcast.JoinConfig{})
	if err != nil {
		log.Fatal(err)
	}
	for {
		select {
		case err := <-closed:
			fmt.Println("closed:", err)
			return
		case <-time.After(20 * time.Millisecond):
			if err := g.Publish(make([]byte, 1000)); err != nil {
				fmt.Println("refused:", err)
			}
		}
	}
}

func TestAMemberIsToldWhatBecomesOfItsDevicesOwnLink(t *testing.T) {
	testenv.RequireGuest(t)
	testenv.Require(t, verbs.CapMulticast)
	k := &link{t: t, exists: true}
	run(t, "ip link add far0 up type veth peer name %s", linkName)
	t.Cleanup(k.delete)
	run(t, "ip link set %s up", linkName)
	run(t, "ip address add %s dev %s", subnet4, linkName)
	run(t, "rdma link add rxe8 type rxe netdev %s", linkName)
	child := testenv.Start(t, "publisher")
	child.WaitFor("heard")
	run(t, "ip link set %s down", linkName)
	child.WaitFor("on rxe8 is down")
	run(t, "ip link set %s up", linkName)
	child.WaitFor("heard")
	run(t, "ip link set %s mtu 900", linkName)
	child.WaitFor("the MTU of rxe8 is 512")
	run(t, "ip link set %s mtu 1500", linkName)
	child.WaitFor("heard")
	k.delete()
	assert.Contains(t, child.WaitFor("closed:"), "removed")
	assert.Zero(t, child.Wait())
}
