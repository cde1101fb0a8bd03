package flow

// Waiter is a sender who waits for room. It may be used again once EndWait has returned.
type Waiter struct {
	// Wake is called once, when the waiter's turn has come or work is refused. It must not block.
	Wake func()

	claim  Claim
	ahead  *Waiter
	behind *Waiter
}

// Wait puts w at the end of the line, for a claim to which Take has answered MustWait.
func (r *Room) Wait(w *Waiter, c Claim) {
	w.claim = c
	r.waiters.add(w)
}

// EndWait takes w out of the line, whether or not it has been woken. It answers Taken if the
// claim is charged, Refused if the actor is ending, and Full if w gave up before it was woken.
func (r *Room) EndWait(w *Waiter) Verdict {
	switch {
	case r.waiters.has(w):
		r.waiters.remove(w)
		return Full
	case r.refusal != nil:
		r.Refund(w.claim)
		return Refused
	}
	return Taken
}

// admitWaiters charges and wakes waiters in their order, for as long as the queue is below limit.
// Charging them here keeps a newcomer from taking their room before they run.
func (r *Room) admitWaiters(limit int) {
	for r.waiters.first != nil && r.queued < limit {
		w := r.waiters.first
		r.waiters.remove(w)
		r.Charge(w.claim)
		w.Wake()
	}
}

// waitingLine is a linked list, so that joining and leaving cost the same however long it is.
type waitingLine struct{ first, last *Waiter }

func (l *waitingLine) add(w *Waiter) {
	if l.last == nil {
		l.first = w
	} else {
		l.last.behind = w
	}
	w.ahead = l.last
	l.last = w
}

func (l *waitingLine) has(w *Waiter) bool { return w.ahead != nil || l.first == w }

func (l *waitingLine) remove(w *Waiter) {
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
	w.ahead = nil
	w.behind = nil
}
