package provider

// EventAcceptFailure is about a listener, and its Cause is an [*AcceptFailure].
// No kernel has this event: it comes from a provider that accepts sockets itself.
const EventAcceptFailure EventType = 1 << 16

// AcceptFailure sums up what has kept clients from a listener since its last report.
type AcceptFailure struct { //nolint:errname // it is a report, and an error only to travel as an event's Cause
	// Dropped counts the clients that sent no valid request, and Failed the accepts that failed.
	Dropped, Failed int
	// Err is the latest failure or, if there was none, why the latest client was dropped.
	Err error
}

func (f *AcceptFailure) Error() string { return f.Err.Error() }
