package qpactor

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// arrivalKind says which callback an arrival is for. The order matters: the kinds up to
// arrivedWrite have used one of the peer's credits, which is returned after their delivery.
type arrivalKind uint8

const (
	// arrivedWhole is a datagram, or a message that came in one frame.
	arrivedWhole arrivalKind = iota
	// arrivedPack is several messages that came in one frame. They are delivered one by one, and
	// the frame's buffer and credit are freed after the last.
	arrivedPack
	// arrivedAssembled is a message that came in several frames.
	arrivedAssembled
	// arrivedWrite is the notice of a WRITE with immediate data.
	arrivedWrite
	// arrivedFirstPart is a copy of the first frame of a longer message, for OnLargeMessage. Its
	// immediate field holds the length of the whole message.
	arrivedFirstPart
	// arrivedEnd says that the peer sends no more.
	arrivedEnd
	// arrivedLeave says that the peer sends no more, and asks this side to close too.
	arrivedLeave
)

func (k arrivalKind) usedCredit() bool { return k <= arrivedWrite }

// arrival is one entry of the inbox.
type arrival struct {
	buf  *bufpool.Buffer
	size uint32
	// slot is the receive's place in its queue, if inReceive is set.
	slot      uint32
	immediate uint32
	source    datagramSource
	kind      arrivalKind
	// inReceive is set if buf is a receive buffer, which is posted again after the delivery.
	inReceive    bool
	hasImmediate bool
	// hasHeader is set if a datagram came with a network header.
	hasHeader bool
}

// setReceive fills in an arrival whose bytes stay in the receive buffer.
func (a *arrival) setReceive(kind arrivalKind, size uint32, wc *verbs.Completion, buf *bufpool.Buffer, slot uint32) {
	a.kind = kind
	a.size = size
	a.buf = buf
	a.slot = slot
	a.inReceive = true
	a.immediate = wc.Immediate
	a.hasImmediate = wc.Flags.Has(verbs.WithImmediate)
}

// inbox holds what has arrived and could not be delivered at once. On a connection the receive
// window bounds it, and on an endpoint EndpointConfig.MailboxSize does. The actor's lock guards it.
type inbox struct {
	arrivals fifo.Queue[arrival]

	// Only the reactor may post receives and return credits. So a worker that has finished with an
	// arrival leaves a receive buffer in spent, and counts any other arrival in spentCredits.
	spent        []queues.SpentReceive
	spentCredits int32

	// packed counts the messages that wait in packs, besides the first of each.
	packed int32
	// serial numbers the deliveries. The present run ends when it reaches lastSerial.
	serial     uint32
	lastSerial uint32
	// nextInPack is the offset of the next message in the current arrival, if that is a pack with
	// messages left. Otherwise it is 0.
	nextInPack int
	// current is the arrival that is being delivered.
	current arrival
	// retained is set if the current arrival's bytes lie in a buffer that the user owns. It keeps
	// that buffer alive until the callback has returned, whatever the user does with it.
	retained holder

	delivering bool
	pastOnOpen bool
	paused     bool

	// assembledBytes is the size of the assembled messages that the handler has not finished with.
	assembledBytes int64
	// messages and bytes count all that has been received.
	messages uint64
	bytes    uint64

	// The two queues begin in these arrays, so that one message at a time touches no other memory.
	firstArrival [1]arrival
	firstSpent   [1]queues.SpentReceive
}

// waiting returns how many deliveries have yet to begin.
func (in *inbox) waiting() int { return in.arrivals.Len() + int(in.packed) }

// shrink frees the memory that the queues have grown into, if they are empty.
func (in *inbox) shrink() {
	if in.arrivals.Len() == 0 {
		in.arrivals = fifo.Over(in.firstArrival[:])
	}
	if len(in.spent) == 0 {
		in.spent = in.firstSpent[:0]
	}
}

// countReceivedLocked adds to the actor's and the loop's totals. Reactor only.
func (c *core) countReceivedLocked(messages, bytes int) {
	c.inbox.messages += uint64(messages)
	c.inbox.bytes += uint64(bytes)
	c.reactor.Traffic.MessagesIn += uint64(messages)
	c.reactor.Traffic.BytesIn += uint64(bytes)
}

// queueArrivalLocked adds an entry to the inbox, for the caller to fill in. Reactor only.
func (c *core) queueArrivalLocked() *arrival {
	if !c.inbox.paused {
		c.actor.WakeInPass()
	}
	return c.inbox.arrivals.Add()
}

// repostSpentLocked posts again the receives that workers have finished with. Reactor only.
func (c *core) repostSpentLocked() {
	for _, spent := range c.inbox.spent {
		c.transport.repostLocked(spent.Slot, spent.Buf)
	}
	c.inbox.spent = c.inbox.spent[:0]
}
