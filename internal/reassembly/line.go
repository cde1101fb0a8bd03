package reassembly

import (
	"container/list"
	"math/bits"
)

const (
	// firstClassLimit is the largest message of size class 0. Each further class takes messages of
	// up to four times the size.
	firstClassLimit = 256 << 10
	// sizeClasses is enough for messages of up to 1 GiB.
	sizeClasses = 7
)

func sizeClass(size int64) int {
	doublings := bits.Len64(uint64(size-1) / firstClassLimit)
	return (doublings + 1) / 2
}

// lineGroup has one line for each size class. A budget has a prompt, a slow and a held-back group.
type lineGroup struct {
	bySize [sizeClasses]line
	// waiting counts the messages in all of the group's lines.
	waiting int
}

// line is where the messages of one size class wait for their turns.
type line struct {
	// tickets holds a ticket for each waiting message, the oldest first.
	tickets list.List
	// underWay counts the accounts that got a turn from this line and will free its memory before
	// long. The line is idle while there are none.
	underWay int
}

// ticket is a message's entry in a line.
type ticket struct {
	account *Account
	waiter  Waiter
}

// Waiter is the connection of a message that waits in line.
type Waiter interface {
	// WaitEnded is called by [Ledger.Notify] when it has taken the message out of its line.
	// The message then has a turn, unless its connection was held back meanwhile. In that case the
	// connection must ask again.
	WaitEnded()
}

// groupFor returns the group in which the account's message would have to wait if it asked now.
func (b *Budget) groupFor(a *Account) *lineGroup {
	switch {
	case a.slow:
		return &b.slow
	case a.heldBack:
		return &b.heldBack
	}
	return &b.prompt
}

func (b *Budget) lineFor(a *Account) *line { return &b.groupFor(a).bySize[sizeClass(a.size)] }

// lineInUse returns the line in which the account counts as under way, or nil.
func (b *Budget) lineInUse(a *Account) *line {
	switch {
	case a.hasTurn:
		return a.lastLine
	case a.finished == 0:
		return nil
	case a.unhandledFor >= StuckAfter:
		// The handler is stuck, so others must not wait for it.
		return nil
	case a.heldBack:
		// Its finished messages cannot be delivered, so only the held-back line waits for them.
		return &b.heldBack.bySize[a.lastClass]
	}
	return a.lastLine
}

func (b *Budget) joinLine(a *Account, w Waiter) {
	a.place = b.lineFor(a).tickets.PushBack(ticket{account: a, waiter: w})
	a.waitsIn = b.groupFor(a)
	a.waitsIn.waiting++
	a.waited = true
	b.waits++
}

// LeaveLine takes the unfinished message out of its line, if it is in one.
func (b *Budget) LeaveLine(a *Account) {
	if !a.Waiting() {
		return
	}
	a.waitsIn.bySize[sizeClass(a.size)].tickets.Remove(a.place)
	a.waitsIn.waiting--
	a.place = nil
	a.waitsIn = nil
}

// SetHeldBack records whether the connection has stopped delivering messages. When delivery
// resumes, a message that waits in a held-back line leaves it, and the connection must ask again.
func (b *Budget) SetHeldBack(a *Account, heldBack bool) {
	if heldBack == a.heldBack {
		return
	}
	b.change(a, func() { a.heldBack = heldBack })
	if a.waitsIn == &b.heldBack {
		b.LeaveLine(a)
	}
}

// inWrongLine reports whether a waiting message's connection has been held back since it asked. The
// message keeps its place until it reaches the front, so that short pauses cannot starve it.
func (b *Budget) inWrongLine(a *Account) bool { return a.waitsIn != b.groupFor(a) }

// nextDue returns a ticket at the front of a line whose wait is over, either because there is room
// for it or because it is in the wrong line. Slow messages go first, as they hold memory already.
func (b *Budget) nextDue() (ticket, bool) {
	for _, group := range [...]*lineGroup{&b.slow, &b.prompt, &b.heldBack} {
		if group.waiting == 0 {
			continue
		}
		for class := range group.bySize {
			front := group.bySize[class].tickets.Front()
			if front == nil {
				continue
			}
			first := front.Value.(ticket)
			if b.inWrongLine(first.account) || b.hasRoomFor(first.account) {
				return first, true
			}
		}
	}
	return ticket{}, false
}

// serve ends every wait that is over, and tells the waiters.
func (b *Budget) serve() {
	for {
		due, ok := b.nextDue()
		if !ok {
			return
		}
		if b.inWrongLine(due.account) {
			b.LeaveLine(due.account)
		} else {
			b.startTurn(due.account)
		}
		due.waiter.WaitEnded()
	}
}
