package reassembly

// Budget decides which messages may arrive, by the rules in the package's documentation. It only
// counts: it has no lock, clock or message memory of its own.
type Budget struct {
	// Limit is how many bytes messages may hold. A line that has no message under way may start one
	// message beyond it. Limit must be set before the first use.
	Limit int64

	// These fields are sums over all accounts, and only tally changes them.
	used        int64 // all the memory that is set aside
	parked      int64 // the part of used that parked messages hold
	slowTurns   int64 // the part of used that turns in the slow lines hold
	advanced    int64 // the bytes of all advances
	sharers     int64 // how many accounts share the memory for advances
	unusedTurns int64 // how many parked messages received nothing in their last turn

	prompt, slow, heldBack lineGroup

	// slowBytes counts all the bytes that have ever come from slow senders.
	slowBytes int64
	// waits counts the times that a message has joined a line.
	waits uint64
}

// change runs edit, which may alter the account in any way, and keeps the budget's sums right.
func (b *Budget) change(a *Account, edit func()) {
	b.tally(a, -1)
	edit()
	b.tally(a, +1)
}

// tally adds an account to the budget's sums if sign is +1, and takes it off them if sign is -1.
func (b *Budget) tally(a *Account, sign int64) {
	b.used += sign * (a.held + a.finished)
	b.advanced += sign * a.advance
	if a.sharing {
		b.sharers += sign
	}
	if a.Parked() {
		b.parked += sign * a.held
		if a.turnWentUnused {
			b.unusedTurns += sign
		}
	} else if a.slow {
		b.slowTurns += sign * a.held
	}
	if line := b.lineInUse(a); line != nil {
		line.underWay += int(sign)
	}
}

// open starts a message of size bytes, and sets held bytes aside for it without a turn.
func (b *Budget) open(a *Account, size, held int) {
	b.change(a, func() {
		a.size = int64(size)
		a.held = int64(held)
		a.idleFor = 0
	})
}

// arrive counts bytes that have come, and sets memory aside for them even if the message has no
// turn, because nothing can stop a sender from using the credits that it has.
func (b *Budget) arrive(a *Account, bytes int) {
	before := a.arrived
	a.arrived += int64(bytes)
	if a.slow {
		b.slowBytes += int64(bytes)
	}
	if a.arrived > a.held {
		// The message is copied whenever its memory grows, and doubling makes that rare.
		b.change(a, func() { a.held = min(a.size, max(a.arrived, 2*before)) })
	}
}

// RenewAdvance lets the sender send up to most bytes of its later messages without asking. It gets
// no more than an even share of the memory for advances, and nothing while prompt senders wait. If
// most is 0, the account gives up its share.
func (b *Budget) RenewAdvance(a *Account, most int) {
	b.change(a, func() {
		// Within change, the sums leave this account out.
		forAdvances := b.Limit / 4
		evenShare := forAdvances / (b.sharers + 1)
		left := forAdvances - b.advanced
		a.sharing = most > 0
		a.advance = min(int64(most), evenShare, left)
		if b.prompt.waiting > 0 {
			a.advance = 0
		}
	})
}

// Ask gives the unfinished message a turn, or else puts it in line. In that case w is told when the
// wait is over. Ask does nothing if the message has a turn or is waiting already.
func (b *Budget) Ask(a *Account, w Waiter) {
	if a.hasTurn || a.Waiting() {
		return
	}
	if b.mayStartAtOnce(a) {
		b.startTurn(a)
		return
	}
	b.joinLine(a, w)
}

// StartIfRoomToSpare gives the unfinished message a turn if memory is so plentiful that nobody is
// likely to miss it. It never puts the message in line, and so suits one that does not need its
// turn yet.
func (b *Budget) StartIfRoomToSpare(a *Account) {
	ample := b.prompt.waiting == 0 && b.used+a.size <= b.Limit/2
	if ample && !a.hasTurn && !a.Waiting() {
		b.startTurn(a)
	}
}

func (b *Budget) mayStartAtOnce(a *Account) bool {
	return b.lineFor(a).tickets.Len() == 0 && b.hasRoomFor(a)
}

// hasRoomFor reports whether the limit allows the message a turn. It ignores who is ahead in line.
func (b *Budget) hasRoomFor(a *Account) bool {
	usedWithTurn := b.used + a.size - a.held
	lineIsIdle := b.lineFor(a).underWay == 0
	switch {
	case a.slow:
		fits := usedWithTurn <= b.Limit && b.slowTurns+a.size <= b.Limit/2
		return lineIsIdle || fits
	case lineIsIdle && !b.tooMuchIsParked():
		// An idle line may go beyond the limit. But each message that it starts may be parked,
		// which leaves the line idle again, so this has to stop once too much is parked.
		return true
	case a.heldBack:
		return usedWithTurn <= b.Limit/2
	}
	return usedWithTurn <= b.Limit
}

func (b *Budget) tooMuchIsParked() bool { return b.parked > b.Limit/2 }

func (b *Budget) startTurn(a *Account) {
	b.LeaveLine(a)
	b.change(a, func() {
		a.hasTurn = true
		a.arrivedBeforeTurn = a.arrived
		a.held = a.size
		a.lastLine = b.lineFor(a)
		a.lastClass = sizeClass(a.size)
	})
	b.setCheckpoint(a)
}

// park ends a turn early. The message keeps memory for what has arrived, and for inFlight more
// bytes, which the sender may have sent already.
func (b *Budget) park(a *Account, inFlight int) {
	b.change(a, func() {
		a.hasTurn = false
		a.slow = true
		a.turnWentUnused = a.arrivedInTurn() == 0
		a.held = min(a.size, a.arrived+int64(inFlight))
	})
	b.setCheckpoint(a)
}

// TurnsGoUnused reports whether any parked message received nothing at all in its last turn.
func (b *Budget) TurnsGoUnused() bool { return b.unusedTurns > 0 }

// finish ends the unfinished message. If the message had a turn and forHandler is set, its memory
// goes on counting until a call of Handled releases it.
func (b *Budget) finish(a *Account, forHandler bool) {
	b.LeaveLine(a)
	b.change(a, func() {
		if forHandler && a.hasTurn {
			a.finished += a.size
		}
		a.unfinished = unfinished{}
	})
}

// Handled releases the memory of finished messages that the handler is done with. The caller says
// that at most left bytes of them still wait for the handler.
func (b *Budget) Handled(a *Account, left int64) {
	if left < a.finished {
		b.change(a, func() {
			a.finished = left
			a.unhandledFor = 0
		})
	}
}
