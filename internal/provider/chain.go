package provider

// A Batch holds requests for many queues, and has two ways to say which requests go to which queue:
//
//   - A List is a run of adjacent requests for one queue. Device.Post posts lists.
//   - A chain links one queue's requests wherever they lie in the batch. The first request names
//     the queue, and each says where the next one is. ChainPoster.PostChains posts chains, each
//     with one doorbell.
//
// An event loop adds requests for its queues in any order. It uses chains, so that nothing has to
// be sorted or copied before the post.

// Chaining is a request's place in its chain.
type Chaining struct {
	// Queue names the chain's queue. It is set only in the first request.
	Queue Queue
	// Next is the distance in the batch to the chain's next request, or 0 in its last request.
	Next uint32
	// Errno is set in the request at which a post failed.
	Errno uint16
	// Taken says that this request is in the queue in spite of its Errno. That happens when the
	// driver has queued the requests, and then fails to ring the doorbell.
	Taken bool
	// FromDriver says that Errno came from the driver, and not from the provider's own checks.
	// ChainPoster.Refusal reads it.
	FromDriver bool
}

// Queue is a ChainPoster's name for a send queue, a receive queue or an SRQ. It is never 0.
type Queue uintptr

// ChainPoster is a Device that can post chains directly, and poll in the same call. That pays where
// each call is costly, as a call into C is.
//
// Its methods use a List only to identify a queue, by the fields QP, SRQ and Recv.
type ChainPoster interface {
	// Borrow returns the name by which a chain refers to a queue. PostChains does not check that
	// the queue is still open, so its QP or SRQ refuses to close until GiveBack. Borrow is fast.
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

// AddChain turns a chain into a list, for a device that is not a ChainPoster. The chain starts at
// index first of the batch from. It is copied to b, and queue, which is one of b's lists, is set to
// select the copies.
//
// The copies still refer to from.SGEs, from.Inline and from.AHs, so the caller must give b those
// arrays before it posts. For that reason the SGE of each receive is appended to from.SGEs.
func (b *Batch) AddChain(from *Batch, first uint32, queue *List) {
	if queue.Recv {
		queue.First = int32(len(b.Recvs))
		for at := first; ; {
			wr := &from.Recvs[at]
			// The request is filled in place, since a copy of it would stall on its fresh stores.
			b.Recvs = append(b.Recvs, RecvWR{})
			added := &b.Recvs[len(b.Recvs)-1]
			added.ID = wr.ID
			added.First = uint32(len(from.SGEs))
			added.Count = 1
			from.SGEs = append(from.SGEs, wr.Only)
			if wr.Next == 0 {
				break
			}
			at += wr.Next
		}
		queue.Count = int32(len(b.Recvs)) - queue.First
	} else {
		queue.First = int32(len(b.Sends))
		for at := first; ; {
			b.Sends = append(b.Sends, from.Sends[at])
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
}
