package queues

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// This file keeps what a request needs, such as its buffer, until the device is done with the
// request.

// Work is an operation that waits for its one result.
type Work interface {
	// Finish gives the result. It runs on the reactor.
	Finish(err error)
}

// Resources is what a request keeps until the device is done with it. Any field may be nil.
type Resources struct {
	// Own is a buffer of the library's, which is then put back in its pool.
	Own *bufpool.Buffer
	// Held is a hold on the user's memory, which is then dropped.
	Held interface{ Drop() }
	// Work is then given the request's result.
	Work Work
}

// Discard releases the resources, and gives err to the work as its result.
func (r Resources) Discard(err error) {
	// The order matters. The user may reuse the held memory as soon as the work finishes, and the
	// work may read its result from Own.
	if r.Held != nil {
		r.Held.Drop()
	}
	if r.Work != nil {
		r.Work.Finish(err)
	}
	if r.Own != nil {
		r.Own.Put()
	}
}

// trackedRequest is a request whose resources have yet to be released. It belongs to the reactor.
type trackedRequest struct {
	Resources
	// seq is the request's number in the send queue.
	seq uint32
	// needsOwnCompletion is set if the completion of a later request does not prove that this one
	// is done. It is cleared when the request's own completion comes.
	needsOwnCompletion bool
	// needsNextSuccess is set if even its own completion proves nothing until the next request has
	// succeeded: see mayCompleteEarly.
	needsNextSuccess bool
	// err is the request's own failure. A request that was only flushed has none.
	err error
}

// Track takes over resources, and releases them when wr, the latest request, is done.
func (link *Link) Track(wr *provider.SendWR, resources Resources) {
	request := link.trackLatest(resources)
	request.needsNextSuccess = link.mayCompleteEarly(wr)
	link.needsEndReads = request.needsNextSuccess
	if wr.Opcode == provider.OpRead {
		link.readsEnd = link.sent
		link.signalsOwed = max(link.signalsOwed, 1)
	}
	// A later completion does not prove that the answer to a READ or an atomic has landed.
	if wr.Opcode.AwaitsAnswer() || link.mayOutlastLaterRequests(wr) {
		request.needsOwnCompletion = true
		wr.Flags |= provider.SendSignaled
		link.unsignalled = 0
	}
}

// mayOutlastLaterRequests reports whether the device may still be using the buffer of wr when a
// later request completes.
func (link *Link) mayOutlastLaterRequests(wr *provider.SendWR) bool {
	return link.Device.Has(provider.QuirkSendsCompleteOutOfOrder) && wr.Flags&provider.SendInline == 0
}

// AfterSends takes over resources, and releases them when all the requests so far are done. The
// link must not be Idle.
func (link *Link) AfterSends(resources Resources) {
	if !link.HasStagedSends() && link.quietTail() > 0 {
		// The latest requests have been posted, and will give no completion.
		link.AddEmptyWrite()
	}
	link.trackLatest(resources)
}

// trackLatest ties resources to the latest request, and makes sure that its chain gives a
// completion.
func (link *Link) trackLatest(resources Resources) *trackedRequest {
	link.SignalLast()
	request := link.tracked.Add()
	request.Resources = resources
	request.seq = link.sent - 1
	if resources.Own != nil {
		link.ownedBytes += int32(len(resources.Own.Mem))
	}
	return request
}

// Trim frees the memory that a burst of tracked requests has left behind.
func (link *Link) Trim() { link.tracked.Trim() }
