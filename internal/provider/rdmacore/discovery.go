//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// deviceNodes is the directory that has an entry for each device that can be opened.
const deviceNodes = "/dev/infiniband"

// listingDelay is how long it may take, after a device's node appears, until the device is listed.
const listingDelay = 2 * time.Second

// discoverEvery limits how often a channel looks for new devices, so that a burst of events does
// not cost a system call each. A new device takes longer than this to get an address and a peer.
const discoverEvery = 10 * time.Millisecond

// discoveredNodes is the modification time of deviceNodes at the last discovery that came late
// enough to have found every device.
var discoveredNodes atomic.Int64

// discoverNewDevices has the thread in discovery.c list the devices, if they may have changed. Call
// it before any call in which librdmacm may meet a new device, because librdmacm would list that
// device on the wrong thread (see discovery.c). The watcher has usually done this already, but some
// containers hide hotplug events from the watcher.
func discoverNewDevices() {
	var nodes unix.Stat_t
	if unix.Stat(deviceNodes, &nodes) != nil || nodes.Mtim.Nano() == discoveredNodes.Load() {
		return
	}
	settled := time.Since(time.Unix(nodes.Mtim.Unix())).Abs() > listingDelay
	C.rl_discover()
	if settled {
		discoveredNodes.Store(nodes.Mtim.Nano())
	}
}
