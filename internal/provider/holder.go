package provider

// ReceiveHolder is a QP that can tell what no NIC's can.
type ReceiveHolder interface {
	// HoldsReceive is fast. It reports whether a message has taken a receive and not yet arrived whole.
	HoldsReceive() bool
}

// ReceiveStack is an SRQ that can fill its receives in another order than they were posted in.
type ReceiveStack interface {
	// FillNewestFirst has each message take the latest receive. Its buffer is likely still in the cache, and those that are never needed are never touched.
	FillNewestFirst()
}

// EventHolder is a completion channel whose events can arise in the very calls that post
// and poll. Holding them back then saves two system calls, and perhaps a thread's wake-up.
type EventHolder interface {
	// HoldEvents keeps events from making the descriptor readable. Holds nest.
	HoldEvents()
	// ReleaseEvents ends a hold. If it reports true, the caller must call Next.
	ReleaseEvents() (waiting bool)
}

// DatagramKeeper is a UD QP that has a buffer in front of its receives, as a socket has.
type DatagramKeeper interface {
	// KeepDatagrams has a datagram wait for its receive, however long that takes. lost hears of those
	// that the buffer had no room for. It runs on any goroutine, and must not call the provider.
	KeepDatagrams(lost func(count uint64))
}
