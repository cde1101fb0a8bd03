package queues

import "github.com/rdmaloop/rdmaloop/internal/provider"

// This file decides which requests of a send queue ask for a completion, which RDMA calls selective
// signalling. A completion covers every request before it. So by default only the last request of
// each chain asks for one, and on a link that sends quietly (see SendQuietly) not even that request
// does.

const (
	// signalsPerQueue bounds how much of the send queue unsignalled requests can fill: at least one
	// in each quarter of its depth asks for a completion. Only a completion frees their slots.
	signalsPerQueue = 4

	// emptyWriteKey is the remote key of a WRITE of no bytes, which needs no valid key. An iWARP
	// NIC may treat the key 0 as special, so this is the key that siw gives its own empty WRITE.
	emptyWriteKey = 1
)

// SendQuietly stops the link's chains from ending with a completion, which would cost a wake-up. It
// is for an RC link whose owner does not wait for its sends. Idle and Confirmed then lag behind
// until a later request completes, or AfterSends asks for a completion. A failure is reported all
// the same.
func (link *Link) SendQuietly() {
	// AfterSends may need an empty WRITE. Not every iWARP NIC is known to allow one, and iWARP NICs
	// are among the devices that lack CapWaitsForReceive, so that serves as the test.
	link.quiet = link.Device.Can(provider.CapWaitsForReceive)
	link.signalsNextChain = !link.quiet
}

// countSend counts one more request, and returns the flag with which it asks for a completion, or
// 0.
func (link *Link) countSend() provider.SendFlags {
	link.sent++
	link.unsignalled++
	// The request that fills the queue asks too, because no slot is left for the empty WRITE that
	// AfterSends would need.
	if signalsPerQueue*link.unsignalled >= link.depth || !link.HasRoom() {
		link.unsignalled = 0
		return provider.SendSignaled
	}
	if link.endsSignalled {
		return provider.SendSignaledIfLast
	}
	return 0
}

// decideSignals decides whether the chain that is about to begin ends with a completion. Even a
// quiet link's chain does while a READ is unanswered, and for the first few posts after a pause in
// its sends (see signalledAfterRest).
func (link *Link) decideSignals() {
	link.signalsDecidedFor = link.Device.batchNumber
	if link.signalsOwed == 0 || link.HasStagedSends() {
		return
	}
	if link.isReading() {
		// Behind a quiet send, AfterSends would need an empty WRITE, and none may follow a READ.
		link.signalsNextChain = true
		return
	}
	link.signalsOwed--
	link.signalsNextChain = link.signalsOwed > 0 || !link.quiet
	if link.wantsTailWatch {
		link.Device.toldOfPost = append(link.Device.toldOfPost, link)
	}
}

// SignalLast asks for a completion at the end of the link's chain of sends, if it has one in the
// batch.
func (link *Link) SignalLast() {
	if link.HasStagedSends() {
		link.endsSignalled = true
		link.lastSend().Flags |= provider.SendSignaledIfLast
	}
}

// AddEmptyWrite adds a signalled WRITE of no bytes to the batch. That needs neither a key nor a
// receive, so it gets a completion in which the peer's software has no part. The caller must have
// checked HasRoom.
func (link *Link) AddEmptyWrite() {
	wr := link.AddSend(provider.OpWrite)
	wr.RemoteKey = emptyWriteKey
	link.SignalLast()
}

// quietTail returns how many of the latest requests are covered by no completion that has been
// asked for.
func (link *Link) quietTail() uint32 {
	if link.endsSignalled {
		return 0
	}
	return link.unsignalled
}
