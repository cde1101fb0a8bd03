package reassembly

import "time"

const (
	// SlowAfter is the time in which a sender must send each quarter of its message. One that takes
	// longer while memory is scarce counts as slow.
	SlowAfter = 500 * time.Millisecond
	// StuckAfter is the longest that a sender or a handler that does nothing can hold up others. It
	// is also the period over which a slow sender is judged.
	StuckAfter = 2 * time.Second
	// advanceLife is how long a sender keeps its advance without beginning a message.
	advanceLife = 10 * time.Second
)

// Each of these divisors gives a fraction, such as 1/1024, with which the bytes of one period of
// StuckAfter are compared.
const (
	// A sender wastes its turn if it sends no more than this fraction of its whole message. At that
	// pace the turn would last for over half an hour.
	wastedTurnDivisor = 1024
	// A sender is hoarding memory if it adds no more than this fraction to what has arrived.
	hoardingDivisor = 64
	// The network counts as busy if all slow senders together send this fraction of what is parked.
	busyNetworkDivisor = 16
)

// checkpoint is the moment from which a sender's pace is measured.
type checkpoint struct {
	age time.Duration
	// arrived and slowBytes are the values that the account and the budget had at that moment.
	arrived, slowBytes int64
}

// Verdict is what the caller of [Budget.Tick] must do about a sender.
type Verdict uint8

const (
	// Keep leaves the sender alone.
	Keep Verdict = iota
	// Park asks the caller to end the message's turn with [Ledger.Park].
	Park
	// Evict asks the caller to end the connection. The message holds memory that others need, and
	// nothing else would free it.
	Evict
)

// Tick lets time pass for an account, and judges the pace of its sender. waitsForSender says that
// the sender is free to send, so that any lack of progress is its own fault.
func (b *Budget) Tick(a *Account, elapsed time.Duration, waitsForSender bool) Verdict {
	b.change(a, func() {
		if a.finished > 0 {
			a.unhandledFor += elapsed
		}
		a.idleFor += elapsed
		if a.idleFor >= advanceLife {
			a.advance = 0
			a.sharing = false
		}
	})
	a.checkpoint.age += elapsed
	switch {
	case a.slow && (a.hasTurn || waitsForSender):
		return b.judgeSlow(a, waitsForSender)
	case a.hasTurn:
		return b.judgePrompt(a)
	}
	// The message has no turn to lose, and this time does not count against its sender.
	b.setCheckpoint(a)
	return Keep
}

func (b *Budget) setCheckpoint(a *Account) {
	a.checkpoint = checkpoint{arrived: a.arrived, slowBytes: b.slowBytes}
}

// judgePrompt judges a sender that has a turn, and has not been slow so far.
func (b *Budget) judgePrompt(a *Account) Verdict {
	if a.arrived-a.checkpoint.arrived > a.size/4 {
		b.setCheckpoint(a)
	}
	// Memory counts as scarce even before anybody waits. Otherwise slow senders could fill the
	// whole budget before the first of them was found.
	memoryIsScarce := b.prompt.waiting > 0 || b.heldBack.waiting > 0 || b.used > b.Limit/2
	if a.checkpoint.age < SlowAfter || !memoryIsScarce {
		return Keep
	}

	b.change(a, func() {
		a.hasTurn = false
		a.slow = true
	})
	if a.arrivedInTurn() > 0 && b.mayStartAtOnce(a) {
		// The message goes on with a turn from a slow line, and so keeps its memory.
		b.startTurn(a)
		return Keep
	}
	return Park
}

// judgeSlow judges a slow sender by what it has sent in the last period of StuckAfter.
func (b *Budget) judgeSlow(a *Account, waitsForSender bool) Verdict {
	if a.checkpoint.age < StuckAfter {
		return Keep
	}
	sent := a.arrived - a.checkpoint.arrived
	sentByAllSlow := b.slowBytes - a.checkpoint.slowBytes
	b.setCheckpoint(a)

	wastesItsTurn := a.hasTurn && b.slow.waiting > 0 && sent <= a.size/wastedTurnDivisor
	if !b.tooMuchIsParked() {
		if wastesItsTurn {
			return Park
		}
		return Keep
	}

	// Too much is parked already, and parking this message would add to it. So the sender is
	// either left alone or evicted.
	shutsOthersOut := b.newcomersAreShutOut() && sent <= a.arrived/hoardingDivisor
	// A network that is busy with slow messages starves some senders through no fault of theirs.
	// The other slow senders will finish and free memory anyway.
	networkIsBusy := sentByAllSlow >= b.parked/busyNetworkDivisor
	toBlame := waitsForSender && !networkIsBusy
	if toBlame && (wastesItsTurn || shutsOthersOut) {
		return Evict
	}
	return Keep
}

// newcomersAreShutOut reports whether a message waits in a prompt or held-back line that is idle.
// An idle line would start it at once, unless too much is parked.
func (b *Budget) newcomersAreShutOut() bool {
	for _, group := range [...]*lineGroup{&b.prompt, &b.heldBack} {
		for class := range group.bySize {
			line := &group.bySize[class]
			if line.tickets.Len() > 0 && line.underWay == 0 {
				return true
			}
		}
	}
	return false
}
