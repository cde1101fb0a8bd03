package netif

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAnAddressIsFollowedFromOneInterfaceToTheNext(t *testing.T) {
	addr := netip.MustParseAddr("192.0.2.1")
	holder, bare, down := &iface{up: true, addrs: []netip.Addr{addr}}, &iface{up: true}, &iface{addrs: []netip.Addr{addr}}
	before := snapshot{2: holder}.locate(addr, 0)
	for _, step := range []struct {
		name string
		now  snapshot
		want Change
	}{
		{"its link goes down", snapshot{2: down}, Change{Down: true}},
		{"it is removed", snapshot{2: bare}, Change{}},
		{"it is back, and another has it too", snapshot{1: holder, 2: holder}, Change{Usable: true}},
		{"both links go down", snapshot{1: down, 2: down}, Change{Down: true}},
		{"the other's comes up", snapshot{1: holder, 2: down}, Change{Left: true, Arrived: true, Usable: true}},
		{"the first takes over again", snapshot{1: down, 2: holder}, Change{Left: true, Arrived: true, Usable: true}},
		{"it moves", snapshot{1: holder, 2: bare}, Change{Left: true, Arrived: true, Usable: true}},
		{"its interface is deleted", snapshot{2: bare}, Change{Left: true}},
		{"that is made again under the same index", snapshot{1: holder}, Change{Arrived: true, Usable: true}},
	} {
		now := step.now.locate(addr, before.index)
		assert.NotEqual(t, before, now, step.name)
		assert.Equal(t, step.want, now.since(before), step.name)
		before = now
	}
}

func TestAZoneNamesTheInterface(t *testing.T) {
	addr := netip.MustParseAddr("fe80::1")
	both := snapshot{1: {name: "a", addrs: []netip.Addr{addr}}, 2: {name: "b", addrs: []netip.Addr{addr}}}
	for zone, index := range map[string]int{"a": 1, "2": 2, "c": 0} {
		assert.Equal(t, index, both.locate(addr.WithZone(zone), 0).index, zone)
	}
}
