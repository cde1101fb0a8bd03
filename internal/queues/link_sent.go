package queues

import (
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file takes the completions of a link's send queue, and says how far that queue has got. The
// numbers of requests wrap around, so they are always compared by their differences.

// sendCompleted routes the completion of the request whose number ends in the bits of index.
func (link *Link) sendCompleted(wc *verbs.Completion, index uint32) {
	// age is 1 for the latest request, 2 for the one before, and so on.
	age := (link.sent - index) & indexMask
	if age == 0 || age > link.sent-link.freed {
		// No such request is outstanding, so this completion has been seen before.
		return
	}
	seq := link.sent - age
	failed := provider.Status(wc.Status) != provider.StatusSuccess
	// Completions can come out of order, and a late one must not move the counts back.
	if age <= link.sent-link.answered {
		link.answered = seq + 1
		if !failed && !link.sendsFailed {
			link.confirmed = seq + 1
		}
	}
	if link.tracked.Len() > 0 {
		link.markCompleted(seq, wc)
		link.freeConfirmed()
	} else {
		link.freed = link.confirmed
	}
	if failed {
		if !link.sendsFailed || int32(seq-link.firstFailed) < 0 {
			link.sendsFailed = true
			link.firstFailed = seq
		}
		const isReceive = false
		link.owner.Failed(wc, isReceive)
	} else {
		link.owner.Sent(wc)
	}
	if link.onDrained != nil {
		link.checkDrained()
	}
}

// markCompleted records the completion in the tracked request with that number, if there is one.
func (link *Link) markCompleted(seq uint32, wc *verbs.Completion) {
	for i := range link.tracked.Len() {
		request := link.tracked.At(i)
		if int32(request.seq-seq) < 0 {
			continue
		}
		if request.seq != seq {
			return
		}
		switch provider.Status(wc.Status) {
		case provider.StatusSuccess:
			request.needsOwnCompletion = false
		case provider.StatusFlushed:
			// Reclaim gives it the cause of the link's end.
		default:
			request.err = wc.Err()
		}
		return
	}
}

// freeConfirmed frees the slots of the requests that are known to be done, and releases their
// resources.
func (link *Link) freeConfirmed() {
	link.freed = link.confirmed
	done := 0
	for ; done < link.tracked.Len(); done++ {
		request := link.tracked.At(done)
		if int32(request.seq-link.confirmed) >= 0 {
			break
		}
		if request.needsOwnCompletion || (request.needsNextSuccess && request.seq+1 == link.confirmed) {
			link.freed = request.seq
			break
		}
	}
	// freed has its final value by now, because a goroutine that gets a result may call InFlight at
	// once.
	for range done {
		link.finishOldest(nil)
	}
}

// finishOldest releases the resources of the oldest tracked request. Its work gets the request's
// own failure if it had one, and otherwise err.
func (link *Link) finishOldest(err error) {
	request := link.tracked.Pop()
	if request.Own != nil {
		link.ownedBytes -= int32(len(request.Own.Mem))
	}
	if request.err != nil {
		err = request.err
	}
	request.Discard(err)
}

// Sends returns how many requests have been added so far. The count wraps around.
func (link *Link) Sends() uint32 { return link.sent }

// Idle reports whether every request so far is known to have succeeded.
func (link *Link) Idle() bool { return link.sent == link.freed }

// Confirmed reports whether the first n requests are known to have succeeded. n is a count that
// Sends has returned.
func (link *Link) Confirmed(n uint32) bool { return link.sent-link.freed <= link.sent-n }

// Succeeded reports, after Drain, whether the first n requests have succeeded. It knows more than
// Confirmed does. A QP that stops reports every request that it had not finished, signalled or not,
// so all those before its first failure have succeeded too.
func (link *Link) Succeeded(n uint32) bool {
	return link.Confirmed(n) || (link.sendsFailed && int32(link.firstFailed-n) >= 0)
}

// allAnswered reports whether every request that asked for a completion has had it.
func (link *Link) allAnswered() bool { return link.sent-link.answered <= link.quietTail() }

// InFlight returns the number of requests whose completion is awaited. Any goroutine may call it.
//
// It races with the reactor on purpose, so that no message pays for an atomic store. Each count is
// one word, which Go reads whole, and the result is only a figure for statistics.
//
//go:norace
//go:noinline
func (link *Link) InFlight() int {
	freed := link.freed
	awaited := int32(link.sent - freed)
	if !link.endsSignalled {
		awaited -= int32(link.unsignalled)
	}
	if awaited < 0 || link.reclaimed {
		return 0
	}
	return int(awaited)
}
