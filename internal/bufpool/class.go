package bufpool

import "math/bits"

// A size is rounded up to that of its class. The coarse classes are the powers of two from 64 bytes
// to 64 KiB. Above those, each doubling has four fine classes (80, 96, 112 and 128 KiB, and so on),
// so that a large buffer wastes at most a fifth of its memory.
const (
	smallestShift = 6
	coarseShift   = 16
	largestShift  = 30

	fineBits        = 2
	finePerDoubling = 1 << fineBits

	coarseClasses = coarseShift - smallestShift + 1
	classCount    = coarseClasses + finePerDoubling*(largestShift-coarseShift)
)

// classOf returns the smallest class whose buffers hold size bytes.
func classOf(size int) int {
	last := uint(max(size, 1) - 1)
	if size <= 1<<coarseShift {
		return bits.Len(last >> smallestShift)
	}
	// The top bit of the last byte's offset gives the doubling, and the next bits the class in it.
	shift := bits.Len(last) - 1
	return coarseClasses + finePerDoubling*(shift-coarseShift) + int(last>>(shift-fineBits)%finePerDoubling)
}

// classSize returns the size of a class's buffers.
func classSize(class int) int {
	if class < coarseClasses {
		return 1 << (class + smallestShift)
	}
	fine := class - coarseClasses
	base := 1 << (coarseShift + fine/finePerDoubling)
	steps := fine%finePerDoubling + 1
	return base + steps*(base>>fineBits)
}
