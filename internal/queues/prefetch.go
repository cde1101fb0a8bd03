package queues

import (
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/prefetch"
	"github.com/rdmaloop/rdmaloop/internal/slots"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// maxCachedLinks is about the most links whose state stays in a core's cache from one message to
// the next.
const maxCachedLinks = 512

// exceedsCache reports whether the device has so many links that each message misses the cache.
func (d *Device) exceedsCache() bool { return len(d.numbers.links) > maxCachedLinks }

// prefetchReceivers fetches into the cache what the routing of these completions' receives will
// touch. It fetches every link first and then every owner, because it must read a link to find its
// owner.
func (d *Device) prefetchReceivers(completions []verbs.Completion) {
	var receivers [pollBatch]*Link
	count := 0
	for i := range completions {
		wc := &completions[i]
		var link *Link
		switch wc.ID & queueMask {
		case fromSharedQueue:
			link = *d.numbers.cacheEntry(wc.QPNumber)
		case fromRecvQueue:
			link, _ = d.set.links.Get(slots.Key(wc.ID >> keyShift))
		}
		if link != nil {
			// All the fields that a message touches come before QP.
			prefetch.Of(link, unsafe.Offsetof(link.QP)).Fetch()
			receivers[count] = link
			count++
		}
	}
	for _, link := range receivers[:count] {
		link.Hot.Fetch()
	}
}
