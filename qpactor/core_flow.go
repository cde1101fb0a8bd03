package qpactor

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

const (
	// entryOverhead is what an entry of the send queue costs besides its bytes, so that empty ones are bounded too.
	entryOverhead = 64
	// A handler's replies may always reach this many times the high-water mark.
	replyCapFactor = 4
)

// sendRoom is the account of what the send queue holds. A sender claims room before it copies anything.
type sendRoom struct {
	// queued is the cost of all claims, and replies that of those that are replies.
	queued, replies int
	highWater       int
	// repliedNow is what the current delivery has replied, which is always taken up to replyAllowance.
	repliedNow, replyAllowance int
	// directBelow bounds the size of a message that may skip the queue. It is 0 until the link takes sends, and from the refusal on.
	directBelow int
	// refusal is set once nothing more is accepted.
	refusal error
	// waiters are served in turn.
	waiters waitingLine
	// blocked is set from an ErrWouldBlock until there is room. If waiters
	// have taken that room, then owedTurn lets in one send that cannot wait.
	blocked, owedTurn, writableDue bool
}

// claim is room for one entry.
type claim struct {
	size  uint32
	reply bool
	// joined counts the messages of a pack after its first. Their lengths are part of size.
	joined uint8
}

func (cl claim) messages() int { return 1 + int(cl.joined) }

// bytes returns the size of the messages themselves.
func (cl claim) bytes() int { return int(cl.size) - int(cl.joined)*wire.LengthSize }

func (cl claim) cost() int { return cl.bytes() + cl.messages()*entryOverhead }

func (r *sendRoom) charge(cl claim) {
	r.queued += cl.cost()
	if cl.reply {
		r.replies += cl.cost()
		r.repliedNow += max(int(cl.size), entryOverhead)
	}
}

// refund gives a claim back. The caller goes on to offerRoomLocked.
func (r *sendRoom) refund(cl claim) {
	r.queued -= cl.cost()
	if cl.reply {
		r.replies -= cl.cost()
	}
}

func (r *sendRoom) fits(cl claim) bool {
	if cl.reply {
		return r.replies < replyCapFactor*r.highWater || r.repliedNow+int(cl.size) <= r.replyAllowance
	}
	return r.queued < r.highWater && r.waiters.first == nil
}

// dontWait stands in for the context of a call that fails at once if there is no room.
var dontWait context.Context

// waitError says why a call stopped waiting for room. Its caller names the operation.
type waitError struct{ error }

func (e waitError) Unwrap() error { return e.error }

// claimForLocked returns the claim that the caller needs for size bytes.
func (c *core) claimForLocked(size int) claim {
	return claim{size: uint32(size), reply: c.inbox.delivering && c.actor.InOwnCallback()}
}

// claimLocked takes room for size bytes. It gives up the lock while it waits.
func (c *core) claimLocked(ctx context.Context, size int) (claim, error) {
	r, cl := &c.room, c.claimForLocked(size)
	switch {
	case r.refusal != nil:
		return cl, r.refusal
	case r.fits(cl):
	case ctx != nil:
		return cl, c.awaitRoomLocked(ctx, cl)
	case r.owedTurn && !cl.reply:
		r.owedTurn = false
	default:
		r.blocked = true
		return cl, ErrWouldBlock
	}
	r.charge(cl)
	return cl, nil
}

// unclaimLocked gives back room that will not be used after all.
func (c *core) unclaimLocked(cl claim) {
	c.room.refund(cl)
	c.offerRoomLocked()
	if c.room.writableDue || c.deliverableLocked() {
		c.actor.Wake()
	}
}

type roomWaiter struct {
	claim claim
	// woken gets one value when the waiter leaves the line.
	woken         chan struct{}
	ahead, behind *roomWaiter
}

// waitingLine is a linked list, so that joining it and leaving it cost the same however long it is.
type waitingLine struct{ first, last *roomWaiter }

func (l *waitingLine) add(w *roomWaiter) {
	if l.last == nil {
		l.first = w
	} else {
		l.last.behind = w
	}
	w.ahead, l.last = l.last, w
}

func (l *waitingLine) has(w *roomWaiter) bool { return w.ahead != nil || l.first == w }

func (l *waitingLine) remove(w *roomWaiter) {
	if w.ahead == nil {
		l.first = w.behind
	} else {
		w.ahead.behind = w.behind
	}
	if w.behind == nil {
		l.last = w.ahead
	} else {
		w.behind.ahead = w.ahead
	}
	w.ahead, w.behind = nil, nil
}

var roomWaiters = sync.Pool{New: func() any { return &roomWaiter{woken: make(chan struct{}, 1)} }}

func (c *core) awaitRoomLocked(ctx context.Context, cl claim) error {
	r, w := &c.room, roomWaiters.Get().(*roomWaiter)
	defer roomWaiters.Put(w)
	w.claim = cl
	r.waiters.add(w)
	c.unlockAndPush()
	woken, err := false, c.reactor.MayWait()
	if err == nil {
		select {
		case <-w.woken:
			woken = true
		case <-ctx.Done():
			err = fmt.Errorf("waiting for the peer to take what is queued: %w", context.Cause(ctx))
		}
	}
	c.actor.Lock()
	if r.waiters.has(w) {
		r.waiters.remove(w)
		return waitError{err}
	}
	if !woken {
		<-w.woken
	}
	if r.refusal != nil {
		r.refund(cl)
	}
	return r.refusal
}

// admitWaiters gives those at the front of the line their claims, for as long as the queue is below limit.
func (r *sendRoom) admitWaiters(limit int) {
	for r.waiters.first != nil && r.queued < limit {
		w := r.waiters.first
		r.waiters.remove(w)
		r.charge(w.claim)
		w.woken <- struct{}{}
	}
}

// isAwaited reports whether somebody has found no room, and has yet to be offered any.
func (r *sendRoom) isAwaited() bool { return r.blocked || r.waiters.first != nil }

// offerRoomLocked serves those who found no room, if the queues have drained to half. The caller sees to OnWritable.
func (c *core) offerRoomLocked() {
	r := &c.room
	if !r.isAwaited() || r.queued > r.highWater/2 {
		return
	}
	// The backlog does not hold up waiters, since one may be the very callback that it is stuck behind.
	r.admitWaiters(r.highWater)
	if r.blocked && c.backlogLocked() <= actor.MaxTasks/2 {
		r.blocked, r.owedTurn, r.writableDue = false, r.queued >= r.highWater, c.has.onWritable
	}
}

// heldBackLocked reports whether the actor's own replies hold back its next delivery.
func (c *core) heldBackLocked() bool {
	return c.room.replies >= c.room.highWater && c.stage < stageStopping
}

// refuseSendsLocked ends the taking of work, for the reason why if the actor has no cause.
func (c *core) refuseSendsLocked(why error) {
	if r := &c.room; r.refusal == nil {
		r.refusal = c.transport.refusalFor(&closedError{cmp.Or(c.life.cause, why)})
		c.life.firstRefusal, r.blocked, r.directBelow = r.refusal, false, 0
		r.admitWaiters(math.MaxInt)
	}
}

func (c *core) refusal() error {
	c.actor.Lock()
	defer c.actor.Unlock()
	return c.room.refusal
}
