//go:build linux

package base

import (
	"fmt"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

var errQueueFull = fmt.Errorf("the queue is full, and only polling a completion frees a slot: %w", syscall.ENOMEM)

// receive is a receive request that has been taken off its queue to be filled.
type receive struct {
	wrID    uint64
	buffers memory.Buffers
}

// postedReceive is a receive request on its queue.
type postedReceive struct {
	wrID     uint64
	sgeCount int
	// first is the first buffer, which is usually the only one. The rest are in
	// receiveQueue.laterSGEs.
	first provider.SGE
}

// receiveQueue holds the posted receives of a QP or an SRQ, whose lock guards it.
type receiveQueue struct {
	depth, maxSGE int
	newestFirst   bool
	// usedSlots counts the receives whose completions have not been polled.
	usedSlots *atomic.Int32
	posted    fifo.Queue[postedReceive]
	laterSGEs fifo.Queue[provider.SGE]
	// graceStart is when the queue last became empty, unless expectsRepost has put it later.
	graceStart time.Time
}

// post adds the receives of list, up to the first that is refused.
func (r *receiveQueue) post(b *provider.Batch, list *provider.List) error {
	err := r.addList(b, list)
	r.usedSlots.Add(list.Posted)
	return err
}

func (r *receiveQueue) addList(b *provider.Batch, list *provider.List) error {
	room := int32(r.depth) - r.usedSlots.Load()
	for i := range list.Count {
		wr := &b.Recvs[list.First+i]
		switch {
		case int(wr.Count) > r.maxSGE:
			return errs.Invalid("the receive has %d buffers, and its queue allows %d", wr.Count, r.maxSGE)
		case int(wr.First)+int(wr.Count) > len(b.SGEs):
			return errs.Invalid("the receive's buffers lie outside its batch")
		case list.Posted >= room:
			return errQueueFull
		}
		r.add(wr.ID, b.SGEs[wr.First:][:wr.Count])
		list.Posted++
	}
	return nil
}

func (r *receiveQueue) add(wrID uint64, sges []provider.SGE) {
	var posted *postedReceive
	if r.newestFirst {
		posted = r.posted.AddFront()
	} else {
		posted = r.posted.Add()
	}
	posted.wrID = wrID
	posted.sgeCount = len(sges)
	if len(sges) > 0 {
		posted.first = sges[0]
	}
	for i := 1; i < len(sges); i++ {
		if r.newestFirst {
			*r.laterSGEs.AddFront() = sges[len(sges)-i]
		} else {
			r.laterSGEs.Push(sges[i])
		}
	}
}

// take moves the next receive to into. It reports false if the queue is empty.
func (r *receiveQueue) take(into *receive) bool {
	if r.posted.Len() == 0 {
		return false
	}
	next := r.posted.At(0)
	into.wrID = next.wrID
	into.buffers.Reset()
	if next.sgeCount > 0 {
		into.buffers.Add(next.first)
	}
	for range next.sgeCount - 1 {
		into.buffers.Add(r.laterSGEs.Pop())
	}
	r.posted.Drop()
	if r.posted.Len() == 0 {
		r.graceStart = time.Now()
	}
	return true
}

// expectsRepost reports whether the owner of an empty queue has yet to poll its last completion, or
// polled it less than grace ago.
func (r *receiveQueue) expectsRepost(grace time.Duration) bool {
	if r.usedSlots.Load() > 0 {
		// A poll's time is not recorded. It may come at any time before the next call of this
		// method, which is up to grace away, so the latest such time stands in for it.
		r.graceStart = time.Now().Add(grace)
	}
	return time.Since(r.graceStart) < grace
}
