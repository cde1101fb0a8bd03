package provider

// EventAcceptFailure reports that a listener has lost clients. The event's Cause is an
// [*AcceptFailure]. No kernel has this event. It comes only from a provider that accepts sockets
// itself.
const EventAcceptFailure EventType = 1 << 16

// AcceptFailure summarizes the clients that a listener has lost since its last report.
type AcceptFailure struct { //nolint:errname // It is a report, and is an error only so that it fits Event.Cause.
	// Dropped counts the clients that sent no valid request. Failed counts the accepts that failed.
	Dropped, Failed int
	// Err is the latest failure or, if there was none, why the latest client was dropped.
	Err error
}

func (f *AcceptFailure) Error() string { return f.Err.Error() }
