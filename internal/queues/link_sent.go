package queues

import (
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file takes the completions of a link's send queue.

func (k *Link) sendCompleted(c *verbs.Completion, index uint32) {
	back := (k.sent - index) & indexMask
	if back == 0 || back > k.sent-k.freed {
		return
	}
	seq, failed := k.sent-back, provider.Status(c.Status) != provider.StatusSuccess
	if back <= k.sent-k.answered {
		k.answered = seq + 1
		if !failed && !k.sendsFailed {
			k.confirmed = seq + 1
		}
	}
	if k.tracked.Len() > 0 {
		k.markTracked(seq, c)
		k.freeConfirmed()
	} else {
		k.freed = k.confirmed
	}
	if failed {
		if !k.sendsFailed || int32(seq-k.firstFailed) < 0 {
			k.sendsFailed, k.firstFailed = true, seq
		}
		k.owner.Failed(c, false)
	} else {
		k.owner.Sent(c)
	}
	if k.drained != nil {
		k.checkDrained()
	}
}

// freeConfirmed frees the slots of the requests that are known to be done, and ends their resources.
func (k *Link) freeConfirmed() {
	k.freed = k.confirmed
	done := 0
	for ; done < k.tracked.Len(); done++ {
		t := k.tracked.At(done)
		if int32(t.seq-k.confirmed) >= 0 {
			break
		}
		if t.needsOwn || t.needsNext && t.seq+1 == k.confirmed {
			k.freed = t.seq
			break
		}
	}
	// The count goes first, since a goroutine that hears of a result may read it at once.
	for range done {
		k.finishOldest(nil)
	}
}

func (k *Link) markTracked(seq uint32, c *verbs.Completion) {
	for i := range k.tracked.Len() {
		t := k.tracked.At(i)
		if int32(t.seq-seq) < 0 {
			continue
		}
		switch status := provider.Status(c.Status); {
		case t.seq != seq || status == provider.StatusFlushed:
		case status == provider.StatusSuccess:
			t.needsOwn = false
		default:
			t.err = c.Err()
		}
		return
	}
}

func (k *Link) finishOldest(err error) {
	t := k.tracked.Pop()
	if t.Own != nil {
		k.pinned -= int32(len(t.Own.Mem))
	}
	if t.err != nil {
		err = t.err
	}
	t.Discard(err)
}

// Trim lets go of memory that a burst left behind.
func (k *Link) Trim() { k.tracked.Trim() }
