package loop

import "github.com/rdmaloop/rdmaloop/internal/reactor"

// Stats holds a loop's figures. Those of type uint64 are counters, which only rise. The others are
// present levels.
type Stats struct {
	// Conns and Endpoints count the RC connections and UD endpoints that have not yet ended.
	Conns, Endpoints int
	// Opened counts the connections that opened. Refused counts the requests that a listener turned
	// away, and FailedDials counts the dials that gave an error.
	Opened, Refused, FailedDials uint64
	// These two are counted only on the embedded provider. DroppedHandshakes counts the TCP clients
	// that were silent or sent no valid request. AcceptFailures counts the times that no client
	// could be accepted, for example for lack of descriptors.
	DroppedHandshakes, AcceptFailures uint64
	// Closed counts the connections that have ended, by cause.
	Closed CloseCounts

	// These four totals cover messages and datagrams, but not READs and WRITEs.
	MessagesReceived, BytesReceived uint64
	MessagesSent, BytesSent         uint64
	// Dropped counts datagrams that were seen to be lost. RC drops nothing.
	Dropped uint64
	// CMEvents counts events from the connection manager.
	CMEvents uint64
	// EventsSkipped counts the completions and asynchronous events that were not shown to a
	// handler, because the handler was thousands of events behind. The loop still acted on them.
	EventsSkipped uint64
	// Panics counts callbacks that panicked or called runtime.Goexit.
	Panics uint64

	// Backlog is how many connections, endpoints and other sources of callbacks are waiting for a
	// worker. BusyWorkers is how many workers are at work.
	Backlog, BusyWorkers int
	// BlockingCalls is how many calls are under way that may wait in the kernel for a peer. Each
	// such call runs on one of at most 1,024 goroutines. BlockingShortages counts the calls that
	// had to wait because all those goroutines were busy.
	BlockingCalls     int
	BlockingShortages uint64
	// SlowCallBacklog is how many calls to set up, tear down or register something are waiting to
	// begin.
	SlowCallBacklog int

	// RegisteredBytes is the memory registered with devices, which the kernel's
	// provider pins. It includes an estimate of the rings that a NIC pins for queues.
	RegisteredBytes int64
	// FreeBuffers and BuffersInUse count registered buffers. A posted receive is in use.
	FreeBuffers, BuffersInUse int
	// ReceiveShortages counts messages copied to the heap because a shared receive queue ran low.
	ReceiveShortages uint64
	// SharedReceivesLow counts the times, at most four a second, that the device found a shared
	// receive queue nearly empty.
	SharedReceivesLow uint64
	// SilentPeersEnded counts connections that were ended before their PeerTimeout, after about a
	// second of silence, because half-arrived messages held all the receives of a shared receive
	// queue.
	SilentPeersEnded uint64
	// SendShortages counts the times that sends had to wait because no more memory could be
	// registered.
	SendShortages uint64
	// UnexpectedCopyBytes counts the bytes of pooled buffers and regions that a send, a READ or a
	// WRITE copied because they were not registered with its device. It leaves out what is copied
	// in any case, such as ordinary bytes and small messages.
	UnexpectedCopyBytes uint64
	// ReassemblyBytes is the memory set aside for messages that arrive in several pieces, under
	// Config.ReassemblyLimit.
	ReassemblyBytes int64
	// ReassemblyShortages counts the times that a message had to wait because of that limit.
	ReassemblyShortages uint64
}

// CloseCounts sorts ended connections by the error given to OnClose. The names
// are those of package qpactor's errors.
type CloseCounts struct {
	// Clean counts nil errors. Aborted counts calls of Abort, and connections that a shutdown had
	// to abort.
	Clean, Aborted                 uint64
	Reset, PeerDead, Stalled, Idle uint64
	Protocol, Panic, DeviceRemoved uint64
	Other                          uint64
}

// Stats returns the loop's figures, even after the loop has ended. It does not wait for the loop,
// so the figures are not all of one instant.
func (l *Loop) Stats() Stats {
	r := l.reactor
	counters := &r.Counters
	shortages := &r.Queues.Shortages
	memory := r.Queues.MemoryUsage()
	backlog, busyWorkers := r.Scheduler.Load()
	blocking := r.Lanes.Blocking.Load()
	return Stats{
		Conns:             int(counters.Conns.Load()),
		Endpoints:         int(counters.Endpoints.Load()),
		Opened:            counters.Opened.Load(),
		Refused:           counters.Refused.Load(),
		FailedDials:       counters.FailedDials.Load(),
		DroppedHandshakes: counters.DroppedHandshakes.Load(),
		AcceptFailures:    counters.AcceptFailures.Load(),
		Closed:            closeCounts(counters),

		MessagesReceived: counters.MessagesIn.Load(),
		BytesReceived:    counters.BytesIn.Load(),
		MessagesSent:     counters.MessagesOut.Load(),
		BytesSent:        counters.BytesOut.Load(),
		Dropped:          counters.Dropped.Load(),
		CMEvents:         counters.CMEvents.Load(),
		EventsSkipped:    counters.EventsSkipped.Load(),
		Panics:           counters.Panics.Load(),

		Backlog:           backlog,
		BusyWorkers:       busyWorkers,
		BlockingCalls:     blocking.Running,
		BlockingShortages: blocking.Delayed,
		SlowCallBacklog:   r.Lanes.Backlog(),

		RegisteredBytes:     memory.Bytes,
		FreeBuffers:         memory.Free,
		BuffersInUse:        memory.InUse,
		ReceiveShortages:    shortages.Receives.Load(),
		SharedReceivesLow:   shortages.SharedLow.Load(),
		SilentPeersEnded:    shortages.SilentPeersEnded.Load(),
		SendShortages:       shortages.Sends.Load(),
		UnexpectedCopyBytes: counters.UnexpectedCopyBytes.Load(),
		ReassemblyBytes:     r.Reassembly.Used(),
		ReassemblyShortages: r.Reassembly.Waits(),
	}
}

func closeCounts(counters *reactor.Counters) CloseCounts {
	closed := &counters.Closed
	return CloseCounts{
		Clean:         closed[reactor.EndClean].Load(),
		Aborted:       closed[reactor.EndAborted].Load(),
		Reset:         closed[reactor.EndReset].Load(),
		PeerDead:      closed[reactor.EndPeerDead].Load(),
		Stalled:       closed[reactor.EndStalled].Load(),
		Idle:          closed[reactor.EndIdle].Load(),
		Protocol:      closed[reactor.EndProtocol].Load(),
		Panic:         closed[reactor.EndPanic].Load(),
		DeviceRemoved: closed[reactor.EndDeviceRemoved].Load(),
		Other:         closed[reactor.EndOther].Load(),
	}
}
