package reassembly

import (
	"container/list"
	"math/bits"
	"time"
)

const (
	// A lane takes sizes that are within a factor of four, from 64 KiB up to 1 GiB.
	sizeClasses = 7
	// A message that had to wait may at first bring this much, and then twice what it has brought in its turn.
	firstStep = 64 << 10
)

// Budget decides which messages may arrive. It has no lock, clock or memory of its own.
//
// A large message goes on only in its turn, which sets its whole size aside, so a message that has a
// turn can always finish. Messages wait for their turns in lanes, by size. A lane that has nobody under
// way may start one message beyond the limit, so that no size starves and none is too large.
//
// A sender that dawdles moves to the slow lanes, which together get half of the limit. If they
// are full it is parked: it gives back all but the room for what it has brought, and waits for another turn.
//
// A connection that is held back, by a pause or by its own replies, hands no message over, and what it waits for
// may need a turn of the same budget. So its messages have lanes of their own, and stop at half of the limit.
type Budget struct {
	Limit int64

	// Only tally changes these sums over all accounts. used is all the memory that is set aside.
	// Of that, parked is for messages that have lost their turn, and slowTurns for turns in the slow lanes.
	used, parked, slowTurns int64
	// advanced is the sum of the advances, and sharers counts the accounts that share them.
	advanced, sharers int64
	// unusedTurns counts the parked messages that brought nothing in their turn.
	unusedTurns int64

	prompt, slow, heldBack lanes
	// slowBytes counts all that slow senders have brought.
	slowBytes int64
	waits     uint64
}

type lanes struct {
	bySize  [sizeClasses]lane
	waiting int
}

type lane struct {
	line list.List
	// underWay counts the accounts whose message has a turn, or has finished and will soon be handled.
	underWay int
}

// Waiter is told when the budget has taken its message out of the line, with a turn or to ask again.
type Waiter interface{ RoomToAssemble() }

// Account is one connection's part in a budget. The zero value has none.
type Account struct {
	unfinished
	// finished is the bytes of messages that had a turn and that the handler is not done with.
	finished int64
	// advance is the bytes of later messages that the sender may bring without asking. It may be 0 while sharing.
	advance int64
	sharing bool
	// heldBack is set while the connection delivers nothing.
	heldBack bool
	// lastLane is where the latest turn was, and lastClass is that lane's size class.
	lastLane  *lane
	lastClass int
	// unhandled is how long the handler has taken nothing, and unused how long no message has begun.
	unhandled, unused time.Duration
}

// unfinished is an account's message that has arrived in part.
type unfinished struct {
	size, arrived int64
	// held is the memory set aside for it.
	held int64
	// turnFrom is what had arrived when its turn began.
	turnFrom int64
	// slow and waited stay set once it has been found slow, or has stood in line.
	turn, slow, waited bool
	// broughtNothing is set if it lost a turn in which nothing came.
	broughtNothing bool
	// inLine is its place, in one of the lanes of waitsIn.
	inLine   *list.Element
	waitsIn  *lanes
	progress progress
}

type ticket struct {
	account *Account
	waiter  Waiter
}

// HasTurn reports whether the message may arrive in full.
func (a *Account) HasTurn() bool { return a.turn }

// Parked reports whether the message has lost its turn, and has yet to get another.
func (a *Account) Parked() bool { return a.slow && !a.turn }

// Waiting reports whether the message is in line for a turn.
func (a *Account) Waiting() bool { return a.inLine != nil }

// Busy reports whether the account has a message, finished or not.
func (a *Account) Busy() bool { return a.size > 0 || a.finished > 0 }

// Sharing reports whether the account has a part in the advances, which only Tick takes back.
func (a *Account) Sharing() bool { return a.sharing }

// Advance returns the bytes of later messages that the sender may bring without asking.
func (a *Account) Advance() int { return int(a.advance) }

// Allowance returns how much more the sender may bring in its turn. In a crowd it
// starts small, so that a sender that turns out slow is parked with little.
func (a *Account) Allowance() int {
	missing := a.size - a.arrived
	if a.waited {
		return int(min(missing, firstStep+2*(a.arrived-a.turnFrom)))
	}
	return int(missing + a.advance)
}

// tally adds an account to the sums, or with a sign of -1 takes it off. Every change to an account lies between the two.
func (b *Budget) tally(a *Account, sign int64) {
	b.used += sign * (a.held + a.finished)
	b.advanced += sign * a.advance
	if a.sharing {
		b.sharers += sign
	}
	if a.Parked() {
		b.parked += sign * a.held
		if a.broughtNothing {
			b.unusedTurns += sign
		}
	} else if a.slow {
		b.slowTurns += sign * a.held
	}
	if lane := b.laneInUse(a); lane != nil {
		lane.underWay += int(sign)
	}
}

// laneInUse returns the lane in which the account counts as under way, or nil.
func (b *Budget) laneInUse(a *Account) *lane {
	switch {
	case a.turn:
		return a.lastLane
	case a.finished == 0 || a.unhandled >= StuckAfter:
		return nil
	case a.heldBack:
		return &b.heldBack.bySize[a.lastClass]
	}
	return a.lastLane
}

func (b *Budget) change(a *Account, change func()) {
	b.tally(a, -1)
	change()
	b.tally(a, +1)
}

func (b *Budget) lanesOf(a *Account) *lanes {
	switch {
	case a.slow:
		return &b.slow
	case a.heldBack:
		return &b.heldBack
	}
	return &b.prompt
}

func (b *Budget) laneOf(a *Account) *lane { return &b.lanesOf(a).bySize[sizeClass(a.size)] }

// sizeClass returns 0 for up to 256 KiB, and one more for each factor of four beyond that.
func sizeClass(size int64) int {
	doublings := bits.Len64(uint64(size-1) / (256 << 10))
	return (doublings + 1) / 2
}

// SetHeldBack says whether the connection has stopped delivering. When it goes on, a message that waits among the held back must ask again.
func (b *Budget) SetHeldBack(a *Account, heldBack bool) {
	if heldBack == a.heldBack {
		return
	}
	b.change(a, func() { a.heldBack = heldBack })
	if a.waitsIn == &b.heldBack {
		b.LeaveLine(a)
	}
}

// inWrongLine reports whether a waiting message's connection has been held back since it
// asked. It keeps its place until it reaches the front, so that short pauses cannot starve it.
func (b *Budget) inWrongLine(a *Account) bool { return a.waitsIn != b.lanesOf(a) }

// open starts a message, of which held bytes are set aside without a turn.
func (b *Budget) open(a *Account, size, held int) {
	b.change(a, func() { a.size, a.held, a.unused = int64(size), int64(held), 0 })
}

// arrive counts bytes that have come. A sender cannot be kept from using the credits that it has, so they need no turn.
func (b *Budget) arrive(a *Account, bytes int) {
	before := a.arrived
	a.arrived += int64(bytes)
	if a.slow {
		b.slowBytes += int64(bytes)
	}
	if a.arrived > a.held {
		// Doubling keeps the copies few.
		b.change(a, func() { a.held = min(a.size, max(a.arrived, 2*before)) })
	}
}

// RenewAdvance lets the sender bring up to most bytes of its later messages without asking, which saves each of them
// a round trip. Senders share a quarter of the limit for that, and get none while others wait.
func (b *Budget) RenewAdvance(a *Account, most int) {
	b.change(a, func() {
		pool := b.Limit / 4
		evenShare, left := pool/(b.sharers+1), pool-b.advanced
		a.sharing = most > 0
		a.advance = min(int64(most), evenShare, left)
		if b.prompt.waiting > 0 {
			a.advance = 0
		}
	})
}

// Ask gives the message a turn, or else puts it in line.
func (b *Budget) Ask(a *Account, w Waiter) {
	if a.turn || a.Waiting() {
		return
	}
	if b.mayStartAtOnce(a) {
		b.startTurn(a)
		return
	}
	a.inLine = b.laneOf(a).line.PushBack(ticket{a, w})
	a.waitsIn, a.waited = b.lanesOf(a), true
	a.waitsIn.waiting++
	b.waits++
}

func (b *Budget) mayStartAtOnce(a *Account) bool { return b.laneOf(a).line.Len() == 0 && b.admits(a) }

// TakeIfAmple gives the message a turn if nobody is likely to miss the room. It is for a message that need not wait in line yet.
func (b *Budget) TakeIfAmple(a *Account) {
	ample := b.prompt.waiting == 0 && b.used+a.size <= b.Limit/2
	if ample && !a.turn && !a.Waiting() {
		b.startTurn(a)
	}
}

// admits reports whether there is room for the message's turn, whoever is ahead of it in line.
func (b *Budget) admits(a *Account) bool {
	usedThen := b.used + a.size - a.held
	laneIsIdle := b.laneOf(a).underWay == 0
	switch {
	case a.slow:
		return laneIsIdle || usedThen <= b.Limit && b.slowTurns+a.size <= b.Limit/2
	case laneIsIdle && !b.tooMuchIsParked():
		// Any newcomer may end up parked, so going beyond the limit has to stop somewhere.
		return true
	case a.heldBack:
		return usedThen <= b.Limit/2
	}
	return usedThen <= b.Limit
}

func (b *Budget) tooMuchIsParked() bool { return b.parked > b.Limit/2 }

func (b *Budget) startTurn(a *Account) {
	b.LeaveLine(a)
	b.change(a, func() {
		a.turn, a.turnFrom = true, a.arrived
		a.held = a.size
		a.lastLane, a.lastClass = b.laneOf(a), sizeClass(a.size)
	})
	b.notePace(a)
}

// LeaveLine takes the message out of the line, if it is in one.
func (b *Budget) LeaveLine(a *Account) {
	if a.Waiting() {
		a.waitsIn.bySize[sizeClass(a.size)].line.Remove(a.inLine)
		a.waitsIn.waiting--
		a.inLine, a.waitsIn = nil, nil
	}
}

// next returns a ticket that is due to leave its line, if any. Slow messages go first, since they already hold memory.
func (b *Budget) next() (ticket, bool) {
	for _, lanes := range [...]*lanes{&b.slow, &b.prompt, &b.heldBack} {
		if lanes.waiting == 0 {
			continue
		}
		for i := range lanes.bySize {
			front := lanes.bySize[i].line.Front()
			if front == nil {
				continue
			}
			if t := front.Value.(ticket); b.inWrongLine(t.account) || b.admits(t.account) {
				return t, true
			}
		}
	}
	return ticket{}, false
}

// serve starts every turn that has come, and tells the waiters.
func (b *Budget) serve() {
	for t, ok := b.next(); ok; t, ok = b.next() {
		if b.inWrongLine(t.account) {
			b.LeaveLine(t.account)
		} else {
			b.startTurn(t.account)
		}
		t.waiter.RoomToAssemble()
	}
}

// park ends a turn early. The message keeps room for what has arrived, and for the bytes that may still be on their way.
func (b *Budget) park(a *Account, onTheirWay int) {
	b.change(a, func() {
		a.turn, a.slow = false, true
		a.broughtNothing = a.arrived == a.turnFrom
		a.held = min(a.size, a.arrived+int64(onTheirWay))
	})
	b.notePace(a)
}

// TurnsGoUnused reports whether a parked sender brought nothing at all in its turn.
func (b *Budget) TurnsGoUnused() bool { return b.unusedTurns > 0 }

// finish ends the message. If it had a turn and goes to the handler, it counts until Handled.
func (b *Budget) finish(a *Account, forHandler bool) {
	b.LeaveLine(a)
	b.change(a, func() {
		if forHandler && a.turn {
			a.finished += a.size
		}
		a.unfinished = unfinished{}
	})
}

// Handled says that no more than left bytes of finished messages still wait for the handler.
func (b *Budget) Handled(a *Account, left int64) {
	if left < a.finished {
		b.change(a, func() { a.finished, a.unhandled = left, 0 })
	}
}
