//go:build linux

package interfaces

import (
	"fmt"
	"log"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// openerMain prints where an endpoint opens by default, or why it does not.
func openerMain() {
	l, err := loop.New(loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	if e, err := qpactor.OpenEndpoint(l, qpactor.EndpointConfig{RecvDepth: 16}, qpactor.EndpointHandler{}); err != nil {
		fmt.Println("outcome:", err)
	} else {
		fmt.Println("outcome:", e.LocalAddr())
	}
}

func TestTheDefaultAddressAndItsErrorNameAnInterfaceThatHasOne(t *testing.T) {
	testenv.RequireGuest(t)
	testenv.Require(t, verbs.CapUD)
	_, second, addr := testenv.AddDownDevice(t)
	outcome := func() string {
		child := testenv.Start(t, "opener")
		defer child.Wait()
		return child.WaitFor("outcome:")
	}
	t.Cleanup(func() {
		run(t, "ip link set eth0 up")
		run(t, "ip address add %s/24 dev eth0", testenv.Host())
		run(t, "ip address add %s/64 dev eth0 nodad", testenv.Host6())
		run(t, "ip route replace 224.0.0.0/4 dev eth0")
	})
	run(t, "ip address flush dev eth0 scope global")
	run(t, "ip address del %s/24 dev %s", addr, second)
	run(t, "ip link set %s up", second)
	run(t, "ip address add fd00:9::1/64 dev %s nodad", second)
	assert.Equal(t, "fd00:9::1", outcome(), "the first interface has only the address that it gave itself")

	run(t, "ip link set eth0 down")
	run(t, "ip link set %s down", second)
	run(t, "ip link add plain0 up type dummy")
	t.Cleanup(func() { run(t, "ip link del plain0") })
	run(t, "ip address add 198.51.100.20/24 dev plain0")
	assert.Contains(t, outcome(), "add a device on an interface that has one: plain0 (198.51.100.20)")
}
