package provider

import "time"

// The interfaces in this file are optional. They offer what a provider in software can do and a NIC
// cannot, and callers find them by a type assertion.

// ReceiveHolder is a QP that can tell whether it is in the middle of receiving a message.
type ReceiveHolder interface {
	// HoldsReceive reports whether a message has taken a receive and has not yet arrived in full.
	// It is fast.
	HoldsReceive() bool
}

// ReceiveStack is an SRQ that need not fill its receives in the order in which they were posted.
type ReceiveStack interface {
	// FillNewestFirst makes each message take the receive that was posted last. That buffer is
	// likely still in the cache, and buffers that are never needed are never touched.
	FillNewestFirst()
}

// EventHolder is a completion channel whose events can arise inside the calls that post and poll.
// Holding the events back during those calls saves two system calls, and perhaps waking a thread.
type EventHolder interface {
	// HoldEvents keeps events from making the descriptor readable. Holds nest.
	HoldEvents()
	// ReleaseEvents ends a hold. If it reports true, an event is waiting, and the caller must call
	// Next.
	ReleaseEvents() (waiting bool)
	// InMemory reports whether all recent traffic has come through shared memory. While events are
	// held, such traffic does not make the descriptor readable either.
	InMemory() bool
	// Progress returns a count that rises whenever bytes move through shared memory, whether or not
	// they complete anything.
	Progress() uint32
	// Wait blocks its thread until the channel's descriptor or the eventfd wake is readable, or
	// until about limit has passed. The caller must call Next afterwards, and pass the same wake
	// each time. Only one goroutine may wait, and the channel must stay open meanwhile.
	Wait(wake int, limit time.Duration) error
}

// DatagramKeeper is a UD QP that has a buffer in front of its receives, as a socket has.
type DatagramKeeper interface {
	// KeepDatagrams makes each datagram wait in the buffer until a receive is posted, however long
	// that takes. The function lost is told how many datagrams the buffer had no room for. That
	// function may run on any goroutine, and must not call the provider.
	KeepDatagrams(lost func(count uint64))
}

// The most blocks, and the most bytes in all, of one request with SendBlocks.
const (
	MaxBlocks     = 256
	MaxBlockBytes = 28 << 10
)

// BlockMover is an RC QP that may take requests with SendBlocks.
type BlockMover interface {
	// MovesBlocks reports whether it does, which depends on its peer. It is fast.
	MovesBlocks() bool
}

// CarrierReporter is an RC QP that chooses how its bytes travel.
type CarrierReporter interface {
	// Carrier returns what moves the bytes now or, after the connection has ended, what moved them
	// last. It is fast, and takes no lock.
	Carrier() Carrier
}

// CarrierOf returns the QP's carrier, which is the device unless the QP is a [CarrierReporter].
func CarrierOf(qp QP) Carrier {
	if reporter, ok := qp.(CarrierReporter); ok {
		return reporter.Carrier()
	}
	return CarrierDevice
}
