package reassembly

import "time"

const (
	// PromptWait is the time in which a sender must bring each quarter of its message, not to count as slow.
	PromptWait = 500 * time.Millisecond
	// Patience is the longest that a sender or a handler that does nothing can be in the way of others.
	Patience = 2 * time.Second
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
		if a.unused += elapsed; a.unused >= advanceLife {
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
	b.notePace(a)
	return Keep
}

func (b *Budget) notePace(a *Account) {
	a.progress = progress{arrived: a.arrived, slowBytes: b.slowBytes}
}

func (b *Budget) judgePrompt(a *Account) Verdict {
	if a.arrived-a.progress.arrived > a.size/4 {
		b.notePace(a)
	}
	// Slow senders are found before anybody waits for them, since by then they might have filled the budget.
	if a.progress.ago < PromptWait || b.prompt.waiting == 0 && b.used <= b.Limit/2 {
		return Keep
	}
	b.change(a, func() { a.turn, a.slow = false, true })
	if a.arrived > a.turnFrom && b.takeIfFree(a) {
		return Keep
	}
	return Park
}

func (b *Budget) judgeSlow(a *Account, expected bool) Verdict {
	if a.progress.ago < Patience {
		return Keep
	}
	brought, allBrought := a.arrived-a.progress.arrived, b.slowBytes-a.progress.slowBytes
	b.notePace(a)
	holdsUpSlow := a.turn && b.slow.waiting > 0 && brought <= a.size/1024
	holdsUpAll := b.newcomersAreShutOut() && brought <= a.arrived/64
	switch {
	case !b.overparked() && holdsUpSlow:
		return Park
	case !b.overparked() || allBrought >= b.parked/16:
		// A link that is busy with slow messages starves some through no fault of theirs, and frees memory anyway.
		return Keep
	case expected && (holdsUpSlow || holdsUpAll):
		return Evict
	}
	return Keep
}

func (b *Budget) newcomersAreShutOut() bool {
	for i := range b.prompt.bySize {
		if lane := &b.prompt.bySize[i]; lane.line.Len() > 0 && lane.underWay == 0 {
			return true
		}
	}
	return false
}
