package reassembly

import "time"

const (
	// SlowAfter is the time in which a sender must bring each quarter of its message, not to count as slow.
	SlowAfter = 500 * time.Millisecond
	// StuckAfter is the longest that a sender or a handler that does nothing can be in the way of others.
	StuckAfter = 2 * time.Second
	// A sender that begins no message for this long loses its advance.
	advanceLife = 10 * time.Second
)

// progress is when a sender last kept its pace, and what it and all slow senders had brought by then.
type progress struct {
	ago                time.Duration
	arrived, slowBytes int64
}

// Verdict is what must become of a sender.
type Verdict uint8

const (
	// Keep leaves it alone.
	Keep Verdict = iota
	// Park takes its turn away.
	Park
	// Evict ends its connection, since nothing else frees the memory that it holds and that others need.
	Evict
)

// Tick lets time pass for an account, and judges its sender. expected says whether the next move is the sender's.
func (b *Budget) Tick(a *Account, elapsed time.Duration, expected bool) Verdict {
	b.change(a, func() {
		if a.finished > 0 {
			a.unhandled += elapsed
		}
		a.unused += elapsed
		if a.unused >= advanceLife {
			a.advance, a.sharing = 0, false
		}
	})
	a.progress.ago += elapsed
	switch {
	case a.slow && (a.turn || expected):
		return b.judgeSlow(a, expected)
	case a.turn:
		return b.judgePrompt(a)
	}
	// It has no turn to lose, and is not to blame for this time.
	b.notePace(a)
	return Keep
}

func (b *Budget) notePace(a *Account) {
	a.progress = progress{arrived: a.arrived, slowBytes: b.slowBytes}
}

// judgePrompt judges a sender that has a turn, and has not been slow so far.
func (b *Budget) judgePrompt(a *Account) Verdict {
	if a.arrived-a.progress.arrived > a.size/4 {
		b.notePace(a)
	}
	// Slow senders are found before anybody waits for them, since by then they might have filled the budget.
	roomIsScarce := b.prompt.waiting > 0 || b.heldBack.waiting > 0 || b.used > b.Limit/2
	if a.progress.ago < SlowAfter || !roomIsScarce {
		return Keep
	}
	b.change(a, func() { a.turn, a.slow = false, true })
	broughtSome := a.arrived > a.turnFrom
	if broughtSome && b.mayStartAtOnce(a) {
		// It goes on in a slow lane, and so keeps its memory.
		b.startTurn(a)
		return Keep
	}
	return Park
}

// judgeSlow judges a slow sender by what it has brought in the last StuckAfter.
func (b *Budget) judgeSlow(a *Account, expected bool) Verdict {
	if a.progress.ago < StuckAfter {
		return Keep
	}
	brought := a.arrived - a.progress.arrived
	allSlowBrought := b.slowBytes - a.progress.slowBytes
	b.notePace(a)

	// At this pace its turn would last for over half an hour, while other slow senders wait.
	wastesItsTurn := a.turn && b.slow.waiting > 0 && brought <= a.size/1024
	if !b.tooMuchIsParked() {
		if wastesItsTurn {
			return Park
		}
		return Keep
	}

	// Parking one more would only add to the bytes that are in the way, so it stays or it ends.
	shutsOthersOut := b.newcomersAreShutOut() && brought <= a.arrived/64
	// A link that is busy with slow messages starves some through no fault of theirs, and frees memory anyway.
	linkIsBusy := allSlowBrought >= b.parked/16
	toBlame := expected && !linkIsBusy
	if toBlame && (wastesItsTurn || shutsOthersOut) {
		return Evict
	}
	return Keep
}

// newcomersAreShutOut reports whether a lane has a line and nobody under way, which only parked bytes can cause.
func (b *Budget) newcomersAreShutOut() bool {
	for _, lanes := range [...]*lanes{&b.prompt, &b.heldBack} {
		for i := range lanes.bySize {
			if lane := &lanes.bySize[i]; lane.line.Len() > 0 && lane.underWay == 0 {
				return true
			}
		}
	}
	return false
}
