package qpactor

import (
	"strconv"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// Wait is what a connection's sending or receiving is waiting for.
type Wait uint8

const (
	// WaitNone means that nothing is held up.
	WaitNone Wait = iota
	// WaitOpen means that the connection has not opened yet.
	WaitOpen
	// WaitCredits means that the peer's handler is slow, paused or held, or that a large message waits for its turn there.
	WaitCredits
	// WaitDevice means that Config.SendDepth requests, or 2 MiB of READs and WRITEs,
	// have not completed: the link is slow or down, or a raw peer has no receive posted.
	WaitDevice
	// WaitReadDepth means that Config.ReadDepth READs and atomics are under way.
	WaitReadDepth
	// WaitMemory means that no more memory can be registered or, when receiving,
	// that loop.Config.ReassemblyLimit is reached.
	WaitMemory
	// WaitResume means that Pause was called.
	WaitResume
	// WaitReplies means that OnMessage is held back until the peer takes its earlier replies.
	WaitReplies
	// WaitHandler means that messages wait for a callback to return, or for a worker.
	WaitHandler
)

// String names what is waited for.
func (w Wait) String() string {
	names := [...]string{"nothing", "the connection to open", "the peer's credits", "the device", "earlier READs",
		"memory", "Resume", "the peer to take replies", "the handler"}
	if int(w) < len(names) {
		return names[w]
	}
	return "Wait(" + strconv.Itoa(int(w)) + ")"
}

// ConnStats is a connection's counters and levels at one instant.
type ConnStats struct {
	// A message counts as sent when it goes to the device, and as received before OnMessage has it.
	// The bytes of a long one count as sent frame by frame, so BytesSent shows whether a slow peer still takes any.
	MessagesSent, BytesSent         uint64
	MessagesReceived, BytesReceived uint64

	// Stage says how far the connection has got, and so what its OnClose waits for.
	Stage Stage
	// Sending and Receiving say why the connection is stalled, if it is.
	Sending, Receiving Wait

	// Queued is the messages and operations in the send queue, and QueuedBytes
	// what they count against Config.HighWater: a message's bytes, and 64 for each entry.
	Queued, QueuedBytes int
	// InFlight is the requests that the device has not completed, and Reads the READs and atomics that they belong to.
	InFlight, Reads int
	// Undelivered is the messages that wait for OnMessage, and Callbacks the timers, funcs and results that wait.
	Undelivered, Callbacks int
	// SendCredits is the frames that a managed peer will take, and RecvCredits those that it may send.
	SendCredits, RecvCredits int
	// After Close or CloseWrite on a managed connection, EndSent says that the device has completed
	// everything up to the mark of this side's end, and EndConfirmed that the peer has all of that.
	// Over the host's TCP, EndSent also waits for the answer to a ping that has much data behind it.
	EndSent, EndConfirmed bool
}

// Stats returns the connection's figures. Keeping them costs next to nothing.
func (c *Conn) Stats() ConnStats {
	c.actor.Lock()
	defer c.actor.Unlock()
	s := ConnStats{
		Stage:        Stage(c.life.Stage()),
		MessagesSent: c.outbox.messages, BytesSent: c.outbox.bytes + uint64(c.outbox.posted),
		MessagesReceived: c.inbox.messages, BytesReceived: c.inbox.bytes,
		Queued: c.outbox.queued(), QueuedBytes: c.room.Queued(), Reads: c.outbox.transfers.readOperations(),
		Undelivered: c.inbox.waiting(), Callbacks: c.actor.Tasks(),
		SendCredits: c.session.Credits(), RecvCredits: c.session.Granted(),
	}
	if c.link != nil {
		s.InFlight = c.link.InFlight()
	}
	s.EndConfirmed = c.session.Delivered()
	s.EndSent = s.EndConfirmed || c.session.EndStamped() && s.InFlight == 0 && c.life.IsOpen() && !c.answerCanCutOffLocked()
	s.Sending, s.Receiving = c.sendWaitLocked(s.InFlight), c.receiveWaitLocked()
	return s
}

func (c *Conn) sendWaitLocked(inFlight int) Wait {
	if c.outbox.entries.Len() == 0 {
		return WaitNone
	}
	switch op := c.outbox.entries.At(0).op; {
	case !c.life.HasOpened():
		return WaitOpen
	case op != nil && op.kind.opcode().AwaitsAnswer() && c.outbox.reads >= c.outbox.readDepth:
		return WaitReadDepth
	case c.managed && (c.session.Credits() == 0 || op == nil && !c.session.MaySend(c.outbox.entries.At(0).claim.Size, c.outbox.posted)):
		return WaitCredits
	case inFlight > 0:
		return WaitDevice
	case !c.flushDue && c.life.IsOpen():
		return WaitMemory
	}
	return WaitNone
}

func (c *Conn) receiveWaitLocked() Wait {
	switch {
	case c.inbox.paused:
		return WaitResume
	case c.heldBackLocked():
		return WaitReplies
	case c.inbox.waiting() > 0 || c.inbox.assembledBytes > 0 || c.placement.pending > 0:
		return WaitHandler
	case c.session.Withholding() && !c.flushDue:
		return WaitMemory
	}
	return WaitNone
}

// firstFlight is less than TCP sends at once on a new connection.
const firstFlight = 8 << 10

// answerCanCutOffLocked reports whether the peer's answer to a control frame could destroy later messages, if this process
// exited now. They may still be in the host's TCP, which drops them when the peer speaks to a closed socket.
func (c *Conn) answerCanCutOffLocked() bool {
	return c.session.SentSinceAsking() > firstFlight && c.device.Has(provider.QuirkHostTCP)
}
