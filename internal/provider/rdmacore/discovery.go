//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// deviceNodes gets an entry for each device that can be opened.
const deviceNodes = "/dev/infiniband"

// settling is how long after its node a device may take to be listed.
const settling = 2 * time.Second

// discoverEvery spares a burst of events a system call each. A new device takes longer than this to get an address and a peer.
const discoverEvery = 10 * time.Millisecond

// discoveredNodes is when deviceNodes had last changed, as of a discovery that cannot have missed anything.
var discoveredNodes atomic.Int64

// discoverNewDevices comes before a call in which librdmacm may meet a new device, and would list it on
// the wrong thread: see discovery.c. The watcher has usually done this, but some containers hide hotplug events.
func discoverNewDevices() {
	var nodes unix.Stat_t
	if unix.Stat(deviceNodes, &nodes) != nil || nodes.Mtim.Nano() == discoveredNodes.Load() {
		return
	}
	settled := time.Since(time.Unix(nodes.Mtim.Unix())).Abs() > settling
	C.rl_discover()
	if settled {
		discoveredNodes.Store(nodes.Mtim.Nano())
	}
}
