package netif

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnAddressIsFollowedFromOneInterfaceToTheNext(t *testing.T) {
	addr := netip.MustParseAddr("192.0.2.1")
	holder, bare, down := &link{up: true, addrs: []netip.Addr{addr}}, &link{up: true}, &link{addrs: []netip.Addr{addr}}
	before := host{2: holder}.locate(addr, 0)
	for _, step := range []struct {
		name string
		now  host
		want Change
	}{
		{"its link goes down", host{2: down}, Change{Down: true}},
		{"it is removed", host{2: bare}, Change{}},
		{"it is back, and another has it too", host{1: holder, 2: holder}, Change{Usable: true}},
		{"both links go down", host{1: down, 2: down}, Change{Down: true}},
		{"the other's comes up", host{1: holder, 2: down}, Change{Left: true, Arrived: true, Usable: true}},
		{"the first takes over again", host{1: down, 2: holder}, Change{Left: true, Arrived: true, Usable: true}},
		{"it moves", host{1: holder, 2: bare}, Change{Left: true, Arrived: true, Usable: true}},
		{"its interface is deleted", host{2: bare}, Change{Left: true}},
		{"that is made again under the same index", host{1: holder}, Change{Arrived: true, Usable: true}},
	} {
		now := step.now.locate(addr, before.index)
		assert.NotEqual(t, before, now, step.name)
		assert.Equal(t, step.want, now.since(before), step.name)
		before = now
	}
}

func TestAZoneNamesTheInterface(t *testing.T) {
	addr := netip.MustParseAddr("fe80::1")
	both := host{1: {name: "a", addrs: []netip.Addr{addr}}, 2: {name: "b", addrs: []netip.Addr{addr}}}
	for zone, index := range map[string]int{"a": 1, "2": 2, "c": 0} {
		assert.Equal(t, index, both.locate(addr.WithZone(zone), 0).index, zone)
	}
}
