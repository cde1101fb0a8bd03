package loop

import "github.com/rdmaloop/rdmaloop/internal/reactor"

// Stats is a loop's counters, which only rise, and its present levels.
type Stats struct {
	// Conns and Endpoints count the RC connections and UD endpoints that have not yet ended.
	Conns, Endpoints int
	// Opened counts connections that opened, Refused the requests that a
	// listener turned away, and FailedDials the dials that gave an error.
	Opened, Refused, FailedDials uint64
	// On the embedded provider, DroppedHandshakes counts TCP clients that were silent or sent no valid
	// request, and AcceptFailures the times that none could be accepted, as for want of descriptors.
	DroppedHandshakes, AcceptFailures uint64
	// Closed counts the connections that have ended, by cause.
	Closed CloseCounts

	// The totals cover messages and datagrams, not READs and WRITEs.
	MessagesReceived, BytesReceived uint64
	MessagesSent, BytesSent         uint64
	// Dropped counts datagrams that were seen to be lost. RC drops nothing.
	Dropped uint64
	// CMEvents counts events from the connection manager.
	CMEvents uint64
	// EventsSkipped counts completions and asynchronous events that were not
	// shown to a handler because it was thousands behind. They were still acted on.
	EventsSkipped uint64
	// Panics counts callbacks that panicked or called runtime.Goexit.
	Panics uint64

	// Backlog is how many actors wait for a worker, and BusyWorkers how many workers are at work.
	Backlog, BusyWorkers int
	// BlockingCalls is how many calls that may wait for a peer in the kernel are under way. Each has
	// a goroutine, up to 1,024, and BlockingShortages counts the calls that found them all taken.
	BlockingCalls     int
	BlockingShortages uint64
	// SlowCallBacklog is how many calls that set up, tear down or register wait for their turn.
	SlowCallBacklog int

	// RegisteredBytes is the memory registered with devices, which the kernel's
	// provider pins. It includes an estimate of the rings that a NIC pins for queues.
	RegisteredBytes int64
	// FreeBuffers and BuffersInUse count registered buffers. A posted receive is in use.
	FreeBuffers, BuffersInUse int
	// ReceiveShortages counts messages copied to the heap because a shared receive queue ran low.
	ReceiveShortages uint64
	// SharedReceivesLow counts the times, at most four a second, that the device found such a queue nearly empty.
	SharedReceivesLow uint64
	// SilentPeersEnded counts connections that were ended before their PeerTimeout, after about a
	// second of silence, because half-arrived messages held all the receives of such a queue.
	SilentPeersEnded uint64
	// SendShortages counts the times that sends had to wait because no more memory could be registered.
	SendShortages uint64
	// ReassemblyBytes is the memory set aside for messages of several frames, under Config.ReassemblyLimit.
	ReassemblyBytes int64
	// ReassemblyShortages counts the times that a message had to wait for its turn at that limit.
	ReassemblyShortages uint64
}

// CloseCounts sorts ended connections by the error given to OnClose. The names
// are those of package qpactor's errors.
type CloseCounts struct {
	// Clean is a nil error, and Aborted a call of Abort or a shutdown's deadline.
	Clean, Aborted                 uint64
	Reset, PeerDead, Stalled, Idle uint64
	Protocol, Panic, DeviceRemoved uint64
	Other                          uint64
}

// Stats returns the loop's figures, also after it has ended. It does not wait
// for the reactor, and the figures are not all of one instant.
func (l *Loop) Stats() Stats {
	c, memory := &l.r.Counters, l.r.Queues.MemoryUsage()
	backlog, workers := l.r.Scheduler.Load()
	short, blocking := &l.r.Queues.Shortages, l.r.Lanes.Blocking.Load()
	closed := func(e reactor.Ending) uint64 { return c.Closed[e].Load() }
	return Stats{
		Conns: int(c.Conns.Load()), Endpoints: int(c.Endpoints.Load()),
		Opened: c.Opened.Load(), Refused: c.Refused.Load(), FailedDials: c.FailedDials.Load(),
		DroppedHandshakes: c.DroppedHandshakes.Load(), AcceptFailures: c.AcceptFailures.Load(),
		Closed: CloseCounts{
			Clean: closed(reactor.EndClean), Aborted: closed(reactor.EndAborted), Reset: closed(reactor.EndReset),
			PeerDead: closed(reactor.EndPeerDead), Stalled: closed(reactor.EndStalled), Idle: closed(reactor.EndIdle),
			Protocol: closed(reactor.EndProtocol), Panic: closed(reactor.EndPanic),
			DeviceRemoved: closed(reactor.EndDeviceRemoved), Other: closed(reactor.EndOther),
		},
		MessagesReceived: c.MessagesIn.Load(), BytesReceived: c.BytesIn.Load(),
		MessagesSent: c.MessagesOut.Load(), BytesSent: c.BytesOut.Load(),
		Dropped: c.Dropped.Load(), CMEvents: c.CMEvents.Load(), EventsSkipped: c.Unheard.Load(),
		Backlog: backlog, BusyWorkers: workers,
		RegisteredBytes: memory.Bytes, FreeBuffers: memory.Free, BuffersInUse: memory.InUse,
		ReceiveShortages: short.Receives.Load(), SendShortages: short.Sends.Load(),
		Panics: c.Panics.Load(), BlockingCalls: blocking.Running, BlockingShortages: blocking.Delayed, SlowCallBacklog: l.r.Lanes.Backlog(),
		SharedReceivesLow: short.SharedLow.Load(), SilentPeersEnded: short.HoldersEnded.Load(),
		ReassemblyBytes: l.r.Reassembly.Used(), ReassemblyShortages: l.r.Reassembly.Waits(),
	}
}
