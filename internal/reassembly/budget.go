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
type Budget struct {
	Limit int64

	// These are sums over all accounts, and only tally changes them.
	used, parked, slowTurns int64
	advanced, sharers       int64
	unusedTurns             int64

	prompt, slow lanes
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

// Waiter is told when its message has got a turn.
type Waiter interface{ RoomToAssemble() }

// Account is one connection's part in a budget. The zero value has none.
type Account struct {
	unfinished
	// finished is the bytes of messages that had a turn and that the handler is not done with.
	finished int64
	// advance is the bytes of later messages that the sender may bring without asking. It may be 0 while sharing.
	advance int64
	sharing bool
	// lastLane is where the latest turn was.
	lastLane *lane
	// unhandled is how long the handler has taken nothing, and unused how long no message has begun.
	unhandled, unused time.Duration
}

// unfinished is an account's message that has arrived in part.
type unfinished struct {
	size, arrived int64
	// held is the memory set aside for it.
	held int64
	// turnFrom is what had arrived when its turn began.
	turnFrom           int64
	turn, slow, waited bool
	// broughtNothing is set if it lost a turn in which nothing came.
	broughtNothing bool
	inLine         *list.Element
	progress       progress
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
func (a *Account) Busy() bool { return a.size|a.finished != 0 }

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
	if a.turn || a.finished > 0 && a.unhandled < Patience {
		a.lastLane.underWay += int(sign)
	}
}

func (b *Budget) change(a *Account, change func()) {
	b.tally(a, -1)
	change()
	b.tally(a, +1)
}

func (b *Budget) lanesOf(a *Account) *lanes {
	if a.slow {
		return &b.slow
	}
	return &b.prompt
}

func (b *Budget) laneOf(a *Account) *lane {
	class := bits.Len64(uint64(a.size-1) >> 18)
	return &b.lanesOf(a).bySize[(class+1)/2]
}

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
		b.change(a, func() { a.held = min(a.size, max(a.arrived, 2*before)) })
	}
}

// RenewAdvance lets the sender bring up to most bytes of its later messages without asking, which saves each of them
// a round trip. Senders share a quarter of the limit for that, and get none while others wait.
func (b *Budget) RenewAdvance(a *Account, most int) {
	b.change(a, func() {
		pool := b.Limit / 4
		a.advance, a.sharing = min(int64(most), pool/(b.sharers+1), pool-b.advanced), most > 0
		if b.prompt.waiting > 0 {
			a.advance = 0
		}
	})
}

// Ask gives the message a turn, or else puts it in line. w is told once it has left the line with a turn.
func (b *Budget) Ask(a *Account, w Waiter) {
	if a.turn || a.Waiting() || b.takeIfFree(a) {
		return
	}
	a.inLine, a.waited = b.laneOf(a).line.PushBack(ticket{a, w}), true
	b.lanesOf(a).waiting++
	b.waits++
}

func (b *Budget) takeIfFree(a *Account) bool {
	if b.laneOf(a).line.Len() == 0 && b.admits(a) {
		b.startTurn(a)
	}
	return a.turn
}

// TakeIfAmple gives the message a turn if nobody is likely to miss the room. It is for a message that need not wait in line yet.
func (b *Budget) TakeIfAmple(a *Account) {
	if !a.turn && !a.Waiting() && b.prompt.waiting == 0 && b.used+a.size <= b.Limit/2 {
		b.startTurn(a)
	}
}

func (b *Budget) admits(a *Account) bool {
	fits, first := b.used+a.size-a.held <= b.Limit, b.laneOf(a).underWay == 0
	if a.slow {
		return first || fits && b.slowTurns+a.size <= b.Limit/2
	}
	// Any newcomer may end up parked, so going beyond the limit has to stop somewhere.
	return fits || first && !b.overparked()
}

func (b *Budget) overparked() bool { return b.parked > b.Limit/2 }

func (b *Budget) startTurn(a *Account) {
	b.LeaveLine(a)
	b.change(a, func() { a.turn, a.held, a.turnFrom, a.lastLane = true, a.size, a.arrived, b.laneOf(a) })
	b.notePace(a)
}

// LeaveLine takes the message out of the line, if it is in one.
func (b *Budget) LeaveLine(a *Account) {
	if a.Waiting() {
		b.laneOf(a).line.Remove(a.inLine)
		b.lanesOf(a).waiting--
		a.inLine = nil
	}
}

// next returns the ticket whose turn has come, if any. Slow messages go first, since they already hold memory.
func (b *Budget) next() (ticket, bool) {
	for _, lanes := range [...]*lanes{&b.slow, &b.prompt} {
		for i := 0; lanes.waiting > 0 && i < sizeClasses; i++ {
			if front := lanes.bySize[i].line.Front(); front != nil {
				if t := front.Value.(ticket); b.admits(t.account) {
					return t, true
				}
			}
		}
	}
	return ticket{}, false
}

// serve starts every turn that has come, and tells the waiters.
func (b *Budget) serve() {
	for t, ok := b.next(); ok; t, ok = b.next() {
		b.startTurn(t.account)
		t.waiter.RoomToAssemble()
	}
}

// park ends a turn early. The message keeps room for what has arrived, and for the bytes that may still be on their way.
func (b *Budget) park(a *Account, onTheirWay int) {
	b.change(a, func() {
		a.turn, a.slow, a.broughtNothing = false, true, a.arrived == a.turnFrom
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
