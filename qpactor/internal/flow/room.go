// Package flow has the rules of back-pressure, as a plain value with no lock, link or clock: what
// an actor's send queue may hold, and who gets room in it next. Start with Room.
package flow

import (
	"math"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

const (
	// EntryOverhead is what a message costs besides its bytes, so that empty ones are bounded too.
	EntryOverhead = 64
	// Replies are always taken until they cost this many times the high-water mark.
	replyCapFactor = 4
)

// Claim is room for one entry of the send queue. A sender takes it before it copies anything.
type Claim struct {
	// Size is the entry's bytes. For a pack, which is small messages that share one frame, it
	// includes the lengths between the messages.
	Size uint32
	// IsReply is set for a send that the actor's own OnMessage or OnDatagram makes.
	IsReply bool
	// Packed counts the messages of a pack after its first.
	Packed uint8
}

// Messages returns how many messages the entry holds.
func (c Claim) Messages() int { return 1 + int(c.Packed) }

// Bytes returns the size of the messages themselves.
func (c Claim) Bytes() int { return int(c.Size) - int(c.Packed)*wire.LengthSize }

// Cost returns what the entry counts against the high-water mark.
func (c Claim) Cost() int { return c.Bytes() + c.Messages()*EntryOverhead }

// Room is the account of one actor's send queue. The actor's lock guards it.
//
// An ordinary send fits while the queue is below the high-water mark. Replies have a higher cap,
// because a handler has no good way to put one off. The price is that the handler gets no further
// message while its replies are above the mark, which in turn slows the peer.
type Room struct {
	// queued is the cost of all claims, and replies is the part of that which replies have.
	queued    int
	replies   int
	highWater int
	// repliedNow is the bytes that the present callback has replied. Up to replyAllowance such
	// bytes are accepted, however full the queue is.
	repliedNow     int
	replyAllowance int
	// A message may bypass the queue only if it is smaller than bypassBelow.
	bypassBelow int
	// refusal is set once the actor takes no more work.
	refusal error
	waiters waitingLine

	// blocked means that a send was turned away, and has yet to be told that there is room.
	blocked bool
	// writableDue means that there is room again, and OnWritable has yet to say so.
	writableDue bool
	// Waiters may fill the queue before OnWritable runs. owesOneSend then admits one send that is
	// not willing to wait, although the queue is full. Otherwise senders that rely on OnWritable
	// could starve.
	owesOneSend   bool
	hasOnWritable bool
}

// Config is the settings of a Room.
type Config struct {
	// HighWater is the cost at which the queue is full.
	HighWater int
	// ReplyAllowance is the bytes that one callback may always reply.
	ReplyAllowance int
	// HasOnWritable is set if the handler wants to be told that there is room again.
	HasOnWritable bool
}

// NewRoom returns the account of an empty queue.
func NewRoom(c Config) Room {
	return Room{highWater: c.HighWater, replyAllowance: c.ReplyAllowance, hasOnWritable: c.HasOnWritable}
}

// Queued returns the cost of all claims.
func (r *Room) Queued() int { return r.queued }

// Replies returns the cost of the claims that are replies.
func (r *Room) Replies() int { return r.replies }

// RepliesAreFull reports whether the handler must get no message until some replies have left.
func (r *Room) RepliesAreFull() bool { return r.replies >= r.highWater }

// BeginDelivery gives the callback that is about to run a fresh allowance for replies.
func (r *Room) BeginDelivery() { r.repliedNow = 0 }

// Verdict is the answer to Take.
type Verdict uint8

const (
	// Taken means that the claim is charged.
	Taken Verdict = iota
	// MustWait means that the caller must go on to Wait.
	MustWait
	// Full means that the send fails for now. OnWritable will follow.
	Full
	// Refused means that the send fails with Refusal.
	Refused
)

// Take charges a claim if there is room for it. mayWait says whether its sender is willing to wait.
func (r *Room) Take(c Claim, mayWait bool) Verdict {
	switch {
	case r.refusal != nil:
		return Refused
	case r.Fits(c):
	case mayWait:
		return MustWait
	case r.owesOneSend && !c.IsReply:
		r.owesOneSend = false
	default:
		r.blocked = true
		return Full
	}
	r.Charge(c)
	return Taken
}

// Fits reports whether there is room for a claim. Only a reply may pass senders who wait.
func (r *Room) Fits(c Claim) bool {
	if c.IsReply {
		return r.replies < replyCapFactor*r.highWater || r.repliedNow+int(c.Size) <= r.replyAllowance
	}
	return r.queued < r.highWater && r.waiters.first == nil
}

// Charge counts a claim, whether or not it fits.
func (r *Room) Charge(c Claim) {
	r.queued += c.Cost()
	if c.IsReply {
		r.replies += c.Cost()
		r.repliedNow += max(int(c.Size), EntryOverhead)
	}
}

// Extend adds size bytes to a claim that is charged, whether or not they fit.
func (r *Room) Extend(c *Claim, size uint32) {
	c.Size += size
	r.queued += int(size)
	if c.IsReply {
		r.replies += int(size)
		r.repliedNow += int(size)
	}
}

// Refund gives a claim back. Offer must follow, though one call will do for many refunds.
func (r *Room) Refund(c Claim) {
	r.queued -= c.Cost()
	if c.IsReply {
		r.replies -= c.Cost()
	}
}

// Block notes that work was turned away for want of something other than room in the queue, so
// that OnWritable follows all the same.
func (r *Room) Block() { r.blocked = true }

// IsAwaited reports whether a sender has found no room, and has yet to be offered any.
func (r *Room) IsAwaited() bool { return r.blocked || r.waiters.first != nil }

// Offer serves the senders who found no room, once the queue has drained to half. Waiters go first.
// OnWritable becomes due only if mayNotify is set, but waiters never depend on that: a waiter may
// be the very callback that keeps the actor from catching up.
func (r *Room) Offer(mayNotify bool) {
	if r.queued > r.highWater/2 {
		return
	}
	r.admitWaiters(r.highWater)
	if r.blocked && mayNotify {
		r.blocked = false
		r.owesOneSend = r.queued >= r.highWater
		r.writableDue = r.hasOnWritable
	}
}

// WritableIsDue reports whether TakeWritable has yet to be called since room was offered.
func (r *Room) WritableIsDue() bool { return r.writableDue }

// TakeWritable reports whether to run OnWritable now. It does so once for each offer.
func (r *Room) TakeWritable() bool {
	wasDue := r.writableDue
	r.writableDue = false
	return wasDue && r.refusal == nil
}

// AllowBypass lets messages of up to largest bytes bypass the queue, unless work is refused.
func (r *Room) AllowBypass(largest int) {
	if r.refusal == nil {
		r.bypassBelow = largest + 1
	}
}

// MayBypass reports whether a message of size bytes may go straight to the device, with no claim.
func (r *Room) MayBypass(size int) bool { return size < r.bypassBelow }

// Refusal returns the error that work gets once the actor is ending, and nil before then.
func (r *Room) Refusal() error { return r.refusal }

// Refuse turns away all further work with refusal, and wakes every waiter to be told so. A later
// call replaces the error.
func (r *Room) Refuse(refusal error) {
	r.refusal = refusal
	r.blocked = false
	r.bypassBelow = 0
	r.admitWaiters(math.MaxInt)
}
