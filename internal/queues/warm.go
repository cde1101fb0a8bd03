package queues

import (
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/prefetch"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// crowded reports whether the device has so many links that their state does not stay in a core's cache.
func (d *Device) crowded() bool { return len(d.numbers.links) > 512 }

// warm fetches what routing a crowded device's receives will touch: first every link, and then its owner.
func (d *Device) warm(completions []verbs.Completion) {
	var receivers [pollBatch]*Link
	n := 0
	for i := range completions {
		c := &completions[i]
		var k *Link
		switch c.ID & queueMask {
		case fromSharedQueue:
			k = *d.numbers.cached(c.QPNumber)
		case fromRecvQueue:
			k, _ = d.set.links.Get(slots.Key(c.ID >> keyShift))
		}
		if k != nil {
			prefetch.Of(k, unsafe.Offsetof(k.QP)).Fetch()
			receivers[n] = k
			n++
		}
	}
	for _, k := range receivers[:n] {
		k.Hot.Fetch()
	}
}
