package qpactor

import (
	"strconv"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Wait is what a connection's sending or receiving is waiting for.
type Wait uint8

const (
	// WaitNone means that nothing is held up.
	WaitNone Wait = iota
	// WaitOpen means that the connection has not opened yet.
	WaitOpen
	// WaitCredits means that a managed peer has given no permission to send more. Either its
	// handler is slow, paused or held back by its own replies, or a large message is waiting for
	// memory at the peer.
	WaitCredits
	// WaitDevice means that Config.SendDepth requests, or Config.TransferWindow bytes of READs and
	// WRITEs, have not completed. The link is slow or down, or a raw peer has no receive posted.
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

var waitNames = [...]string{
	WaitNone:      "nothing",
	WaitOpen:      "the connection to open",
	WaitCredits:   "the peer's credits",
	WaitDevice:    "the device",
	WaitReadDepth: "earlier READs",
	WaitMemory:    "memory",
	WaitResume:    "Resume",
	WaitReplies:   "the peer to take replies",
	WaitHandler:   "the handler",
}

// String names what is waited for.
func (w Wait) String() string {
	if int(w) < len(waitNames) {
		return waitNames[w]
	}
	return "Wait(" + strconv.Itoa(int(w)) + ")"
}

// ConnStats is a connection's counters and levels at one instant.
type ConnStats struct {
	// A message counts as sent when it goes to the device. The bytes of a long one count frame by
	// frame, so BytesSent shows whether a slow peer still takes any.
	MessagesSent, BytesSent uint64
	// A message counts as received when it has arrived, which is before OnMessage has it.
	MessagesReceived, BytesReceived uint64

	// Stage says how far the connection has got, and so what its OnClose waits for.
	Stage Stage
	// Carrier says what moves the bytes: a device, shared memory or TCP. It is valid once the
	// connection has opened. After the end it is what moved them last.
	Carrier verbs.Carrier
	// Sending and Receiving say what each direction is waiting for, if anything.
	Sending, Receiving Wait

	// Queued counts the messages and operations in the send queue. QueuedBytes is what they count
	// against Config.HighWater, which is each message's bytes and 64 more for each entry.
	Queued, QueuedBytes int
	// InFlight counts the requests that the device has not completed. Reads counts the READs and
	// atomics that those requests belong to.
	InFlight, Reads int
	// TransferWindow is how many bytes of READs and WRITEs may be in flight at present.
	TransferWindow int
	// Undelivered counts the messages that wait for OnMessage. Callbacks counts the timers, funcs
	// and results that wait to run.
	Undelivered, Callbacks int
	// SendCredits is how many frames a managed peer will take, and RecvCredits how many it may
	// send.
	SendCredits, RecvCredits int
	// EndSent and EndConfirmed follow a Close or CloseWrite on a managed connection. EndSent says
	// that the device has completed everything up to this side's end. Over the host's TCP, EndSent
	// also waits for the answer to any ping that was followed by more than 8 KiB of messages.
	// EndConfirmed says that the peer has confirmed everything up to this side's end.
	EndSent, EndConfirmed bool
}

// Stats returns the connection's figures. Keeping them costs next to nothing.
func (c *Conn) Stats() ConnStats {
	c.actor.Lock()
	defer c.actor.Unlock()
	inFlight := 0
	var carrier verbs.Carrier
	if c.link != nil {
		inFlight = c.link.InFlight()
		carrier = c.link.QP.Carrier()
	}
	return ConnStats{
		MessagesSent:     c.outbox.messages,
		BytesSent:        c.outbox.bytes + uint64(c.outbox.posted),
		MessagesReceived: c.inbox.messages,
		BytesReceived:    c.inbox.bytes,
		Stage:            Stage(c.life.Stage()),
		Carrier:          carrier,
		Sending:          c.sendWaitLocked(inFlight),
		Receiving:        c.receiveWaitLocked(),
		Queued:           c.outbox.queued(),
		QueuedBytes:      c.room.Queued(),
		InFlight:         inFlight,
		Reads:            c.outbox.transfers.readOperations(),
		TransferWindow:   c.outbox.transfers.window.Size(),
		Undelivered:      c.inbox.waiting(),
		Callbacks:        c.actor.Tasks(),
		SendCredits:      c.session.Credits(),
		RecvCredits:      c.session.Granted(),
		EndSent:          c.endIsSentLocked(inFlight),
		EndConfirmed:     c.session.Delivered(),
	}
}

func (c *Conn) sendWaitLocked(inFlight int) Wait {
	if c.outbox.entries.Len() == 0 {
		return WaitNone
	}
	next := c.outbox.first()
	switch {
	case !c.life.HasOpened():
		return WaitOpen
	case next.op != nil && next.op.kind.opcode().AwaitsAnswer() && c.outbox.reads >= c.outbox.readDepth:
		return WaitReadDepth
	case c.managed && c.session.Credits() == 0:
		return WaitCredits
	case c.managed && next.op == nil && !c.session.MaySend(next.claim.Size, c.outbox.posted):
		return WaitCredits
	case inFlight > 0:
		return WaitDevice
	case !c.flushDue && c.life.IsOpen():
		// The last flush left the entry behind, and no other reason for that remains.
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

// endIsSentLocked reports whether the process could exit now without losing anything that it sent.
func (c *Conn) endIsSentLocked(inFlight int) bool {
	if c.session.Delivered() {
		return true
	}
	if !c.session.EndStamped() || inFlight > 0 || !c.life.IsOpen() {
		return false
	}
	// Completed messages may still be in the host's TCP. If the process exited, the peer's answer
	// to an earlier control frame would reach a closed socket, and TCP would then drop them.
	return c.session.SentSinceAsking() <= firstFlight || !c.device.Has(provider.QuirkHostTCP)
}
