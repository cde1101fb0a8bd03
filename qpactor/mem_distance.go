package qpactor

import "github.com/rdmaloop/rdmaloop/internal/sys"

// copyDistance is more than any distance within a host.
const copyDistance = 1 << 16

// DistanceTo returns how far m's device is from the bytes of b: 0 if no device could be nearer or
// the distance is unknown, and more the farther it is. The number is only for comparing devices. b
// stays the caller's, and any goroutine may call DistanceTo.
//
// For host memory it compares the NUMA nodes of the device and of b's first page. That takes one
// system call, and none on a host with one node. For device memory with a PCIAddress, it compares
// the two PCI paths and then the nodes. If b is registered elsewhere and cannot be used in place on
// m, as with a pooled buffer of another Memory, then m is farther than any Memory where it can.
func (m Memory) DistanceTo(b Buffer) int {
	if m.device == nil {
		return copyDistance
	}
	distance := 0
	if b.expectsNoCopy() && !b.isOrWillBeOn(m) {
		distance = copyDistance
	}
	place := &m.device.Place
	switch {
	case b.OnDevice():
		distance += place.DistanceTo(&b.region.onDevice.place)
	case b.length > 0 && place.HasNode():
		distance += place.DistanceToNode(sys.NodeOf(uintptr(b.addr())))
	}
	return distance
}
