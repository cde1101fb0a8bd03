package provider

// ReceiveHolder is a QP that can tell what no NIC's can.
type ReceiveHolder interface {
	// HoldsReceive is fast. It reports whether a message has taken a receive and not yet arrived whole.
	HoldsReceive() bool
}

// EventHolder is a completion channel whose events can arise in the very calls that post
// and poll. Holding them back then saves two system calls, and perhaps a thread's wake-up.
type EventHolder interface {
	// HoldEvents keeps events from making the descriptor readable. Holds nest.
	HoldEvents()
	// ReleaseEvents ends a hold. If it reports true, the caller must call Next.
	ReleaseEvents() (waiting bool)
}
