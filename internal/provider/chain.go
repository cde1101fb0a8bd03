package provider

// A loop adds requests for its queues in any order, so its batch has no lists. Instead, the
// requests for one queue are linked into a chain, which is posted with one doorbell. The first
// request names the queue, and each says where the next one is. So nothing has to be sorted or
// copied before the post.

// Chaining is a request's place in its chain.
type Chaining struct {
	// Queue names the chain's queue. It is set only in the first request.
	Queue Queue
	// Next is the distance in the batch to the chain's next request, or 0 in the last.
	Next uint32
	// Errno is set in the request at which a post failed.
	Errno uint16
	// Taken says that the queue has the failed request all the same, as after a failed doorbell.
	Taken bool
	// FromDriver says that Errno came from the driver, and not from the provider's own checks.
	// ChainPoster.Refusal reads it.
	FromDriver bool
}

// Queue is a ChainPoster's name for a send queue, a receive queue or an SRQ. It is never 0.
type Queue uintptr

// ChainPoster is a Device that can post chains directly, and poll in the same call. That pays where
// each call is costly, as a call into C is.
type ChainPoster interface {
	// Borrow returns the name of the queue that the list would go to. The queue's QP or SRQ refuses
	// to close until GiveBack. Borrow is fast.
	Borrow(queue List) (Queue, error)
	// GiveBack ends one Borrow of the queue.
	GiveBack(queue List)
	// PostChains posts the chains of receives and then the chains of sends. If cq is not nil, it
	// then polls cq. refused reports whether any request has an Errno. The caller keeps the CQ and
	// the address handles open during the call. PostChains is fast.
	PostChains(b *Batch, cq CQ, into []Completion) (refused bool, polled int, err error)
	// Refusal turns the Errno of a request into an error. The request is at the given index of b,
	// and was meant for the given queue.
	Refusal(b *Batch, index int, queue List) error
}

// AddChain turns a chain into a list, for a device that is not a ChainPoster. It copies the chain
// that starts at index first of chains to b, as a list for the given queue. The copies still refer
// to the SGEs, inline bytes and address handles of chains, so the caller must give b those arrays
// before it posts.
func (b *Batch) AddChain(chains *Batch, first uint32, queue List) {
	if queue.Recv {
		queue.First = int32(len(b.Recvs))
		for at := first; ; {
			wr := &chains.Recvs[at]
			b.Recvs = append(b.Recvs, RecvWR{ID: wr.ID, First: uint32(len(chains.SGEs)), Count: 1})
			chains.SGEs = append(chains.SGEs, wr.Only)
			if wr.Next == 0 {
				break
			}
			at += wr.Next
		}
		queue.Count = int32(len(b.Recvs)) - queue.First
	} else {
		queue.First = int32(len(b.Sends))
		for at := first; ; {
			b.Sends = append(b.Sends, chains.Sends[at])
			wr := &b.Sends[len(b.Sends)-1]
			next := wr.Next
			if next == 0 && wr.Flags&SendSignaledIfLast != 0 {
				wr.Flags |= SendSignaled
			}
			wr.Flags &^= SendSignaledIfLast
			wr.Chaining = Chaining{}
			if next == 0 {
				break
			}
			at += next
		}
		queue.Count = int32(len(b.Sends)) - queue.First
	}
	b.Lists = append(b.Lists, queue)
}
