//go:build linux

package interfaces

import (
	"fmt"
	"log"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// openerMain prints where an endpoint of any family, and one of IPv4, opens by default, or why it does not.
func openerMain() {
	l, err := loop.New(loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	for _, family := range []cmevents.Family{cmevents.AnyFamily, cmevents.IPv4} {
		e, err := qpactor.OpenEndpoint(l, qpactor.EndpointConfig{Family: family, RecvDepth: 16}, qpactor.EndpointHandler{})
		if err != nil {
			fmt.Println("outcome:", err)
		} else {
			fmt.Println("outcome:", e.LocalAddr())
		}
	}
}

func TestTheDefaultAddressAndItsErrorNameAnInterfaceThatHasOne(t *testing.T) {
	testenv.RequireGuest(t)
	testenv.Require(t, verbs.CapUD)
	_, second, addr := testenv.AddDevice(t)
	run(t, "ip address del %s/24 dev %s", addr, second)
	run(t, "ip address add fd00:9::1/64 dev %s nodad", second)
	run(t, "ip link add plain0 up type dummy")
	t.Cleanup(func() { run(t, "ip link del plain0") })
	run(t, "ip address add 198.51.100.20/24 dev plain0")
	// The first interface keeps only the link-local address that it gave itself.
	run(t, "ip address flush dev eth0 scope global")
	t.Cleanup(func() {
		run(t, "ip address add %s/24 dev eth0", testenv.Host())
		run(t, "ip address add %s/64 dev eth0 nodad", testenv.Host6())
		run(t, "ip route replace 224.0.0.0/4 dev eth0")
	})
	child := testenv.Start(t, "opener")
	assert.Equal(t, "fd00:9::1", child.WaitFor("outcome:"))
	assert.Contains(t, child.WaitFor("outcome:"), "add a device on an interface that has one: plain0 (198.51.100.20)")
	assert.Zero(t, child.Wait())
}
