package provider

// A loop's queues take turns in any order, so its batch has no lists. Instead the requests for one queue
// form a chain, which shares a doorbell: the first names the queue, and each says where the next one is.
// Nothing then has to be sorted or copied before the post.

// Chaining is a request's place in its chain.
type Chaining struct {
	// Queue is set only in the first request.
	Queue Queue
	// Next is how far on in the batch the next request is, or 0 in the last.
	Next uint32
	// Errno is set in the request at which a post failed. Taken means that the queue has that request all the
	// same, as after a failed doorbell. FromDriver is for ChainPoster.Refusal.
	Errno             uint16
	Taken, FromDriver bool
}

// Queue is a ChainPoster's name for a send queue, a receive queue or an SRQ. It is never 0.
type Queue uintptr

// ChainPoster is a device that takes chains as they are. That is worth having where each call has a price, as one into C has.
type ChainPoster interface {
	// Borrow is fast. It names the queue that the list would go to, whose QP or SRQ refuses to close until GiveBack.
	Borrow(queue List) (Queue, error)
	GiveBack(queue List)
	// PostChains is fast. It posts the chains of receives and then those of sends, and reports whether
	// any request has an Errno. Unless cq is nil, it then polls that. The caller keeps the CQ and the address handles open meanwhile.
	PostChains(b *Batch, cq CQ, into []Completion) (refused bool, polled int, err error)
	// Refusal explains the Errno of the request at that index, which was for that queue.
	Refusal(b *Batch, index int, queue List) error
}

// AddChain adds a list to b with a copy of the chain that starts at index first of chains. queue says
// where it goes. It is for a device that is no ChainPoster, which must be given the rest of chains' arrays too.
func (b *Batch) AddChain(chains *Batch, first uint32, queue List) {
	if queue.Recv {
		queue.First = int32(len(b.Recvs))
		for at, step := first, uint32(1); step != 0; at += step {
			wr := &chains.Recvs[at]
			b.Recvs = append(b.Recvs, RecvWR{ID: wr.ID, First: uint32(len(chains.SGEs)), Count: 1})
			chains.SGEs = append(chains.SGEs, wr.Only)
			step = wr.Next
		}
		queue.Count = int32(len(b.Recvs)) - queue.First
	} else {
		queue.First = int32(len(b.Sends))
		for at, step := first, uint32(1); step != 0; at += step {
			b.Sends = append(b.Sends, chains.Sends[at])
			wr := &b.Sends[len(b.Sends)-1]
			step = wr.Next
			if step == 0 && wr.Flags&SendSignaledIfLast != 0 {
				wr.Flags |= SendSignaled
			}
			wr.Flags &^= SendSignaledIfLast
			wr.Chaining = Chaining{}
		}
		queue.Count = int32(len(b.Sends)) - queue.First
	}
	b.Lists = append(b.Lists, queue)
}
