package qpactor

// EndpointStats is an endpoint's counters and levels at one instant.
type EndpointStats struct {
	// A datagram counts as sent when the device has finished with it, and as received when it joins
	// the queue for OnDatagram.
	DatagramsSent, BytesSent         uint64
	DatagramsReceived, BytesReceived uint64
	// Dropped counts the datagrams that arrived and were not delivered, because
	// EndpointConfig.MailboxSize was reached, the embedded provider's socket was full, the receive
	// failed, or the endpoint was aborted. It leaves out what an RDMA device drops when no receive
	// is posted, which the device does not report.
	Dropped uint64
	// Unsent counts the datagrams that were accepted and did not leave. The loop's Dropped counter
	// includes both Dropped and Unsent.
	Unsent uint64
	// Recoveries counts the times that the QP was brought back from an error state.
	Recoveries uint64

	// Stage says how far the endpoint has got, and so what its OnClose waits for.
	Stage Stage
	// Queued counts the datagrams that have neither left nor failed yet, and InFlight those among
	// them that the device has. QueuedBytes is what they count against HighWater, which is their
	// bytes and 64 more for each. Datagrams that wait for a host that has not answered the look-up
	// of its address for 200 ms add nothing to QueuedBytes.
	Queued, InFlight, QueuedBytes int
	// Undelivered counts the datagrams that wait for OnDatagram, and Callbacks the timers, funcs
	// and results that wait.
	Undelivered, Callbacks int
	// Handles counts the address handles that the endpoint holds or is making.
	Handles int
	// HandlesMade counts all the address handles that the endpoint has ever made.
	HandlesMade uint64
}

// Stats returns the endpoint's figures.
func (e *Endpoint) Stats() EndpointStats {
	e.actor.Lock()
	defer e.actor.Unlock()
	return EndpointStats{
		DatagramsSent:     e.outbox.sent,
		BytesSent:         e.outbox.bytesSent,
		DatagramsReceived: e.inbox.messages,
		BytesReceived:     e.inbox.bytes,
		Dropped:           e.dropped.Load(),
		Unsent:            e.outbox.unsent,
		Recoveries:        e.repair.count,
		Stage:             Stage(e.life.Stage()),
		Queued:            e.outbox.outstanding(),
		InFlight:          e.outbox.inFlight.Len(),
		QueuedBytes:       e.room.Queued(),
		Undelivered:       e.inbox.arrivals.Len(),
		Callbacks:         e.actor.Tasks(),
		Handles:           e.outbox.handles.Len(),
		HandlesMade:       e.outbox.handlesMade,
	}
}

// countDropped adds to the endpoint's and the loop's totals. Any goroutine may call it.
func (e *Endpoint) countDropped(count uint64) {
	e.dropped.Add(count)
	e.reactor.Counters.Dropped.Add(count)
}
