package lifecycle

import "cmp"

// Life is an actor's stage, its intent and the cause of its end. The zero value is Opening.
//
// The actor's lock guards it. But only the reactor moves it through the stages up to Delivering,
// so the reactor may call IsOpening, IsOpen, HasOpened and HasStopped without that lock.
type Life struct {
	// stage goes no further than Delivering. A worker enters the last two stages, Sealed and
	// Closed, and stores them in finalStage, so that it never writes what the reactor reads without
	// the lock.
	stage      Stage
	finalStage Stage
	intent     Intent
	opened     bool
	owesClose  bool
	endedWell  bool

	// cause is the first reason for the end. abortCause is kept apart for an abort that comes
	// during the teardown, because the teardown may yet find what went wrong before it.
	cause      error
	abortCause error
}

// Stage returns how far the actor has got.
func (l *Life) Stage() Stage { return max(l.stage, l.finalStage) }

// IsOpening reports whether the actor has neither opened nor stopped.
func (l *Life) IsOpening() bool { return l.stage == Opening }

// IsOpen reports whether the actor has opened and has not stopped.
func (l *Life) IsOpen() bool { return l.stage == Open }

// HasOpened reports whether the actor has ever opened.
func (l *Life) HasOpened() bool { return l.opened }

// HasStopped reports whether the teardown has begun.
func (l *Life) HasStopped() bool { return l.stage >= Stopping }

// IsTornDown reports whether the teardown is over, so that only callbacks are left.
func (l *Life) IsTornDown() bool { return l.stage >= Delivering }

// Intent returns how the actor has been asked to end.
func (l *Life) Intent() Intent { return l.intent }

// IsAborted reports whether the intent is Abort.
func (l *Life) IsAborted() bool { return l.intent == Abort }

// IsWorking reports whether the actor is open and has not been aborted, so that it may use its QP.
func (l *Life) IsWorking() bool { return l.stage == Open && l.intent != Abort }

// IsDoomed reports whether the teardown has begun, or will begin in the next flush.
func (l *Life) IsDoomed() bool { return l.intent == Abort || l.stage >= Stopping }

// MustStop reports whether an abort or a complete graceful close calls for the teardown.
func (l *Life) MustStop() bool { return l.intent == Abort || l.endedWell }

// DropsArrivals reports whether what has arrived is discarded instead of delivered.
func (l *Life) DropsArrivals() bool { return l.intent == Abort || (l.stage >= Delivering && !l.opened) }

// OwesClose reports whether the user has the actor, and so must get its OnClose.
func (l *Life) OwesClose() bool { return l.owesClose }

// EndedWell reports whether a graceful close is complete.
func (l *Life) EndedWell() bool { return l.endedWell }

// Cause returns the error for OnClose. It is nil as long as nothing has gone wrong.
func (l *Life) Cause() error { return l.cause }

// CauseOrAbort returns Cause or, if that is nil, the cause of an abort during the teardown.
func (l *Life) CauseOrAbort() error { return cmp.Or(l.cause, l.abortCause) }

// HandToUser notes that the user has the actor, or is sure to get it.
func (l *Life) HandToUser() { l.owesClose = true }

// Open notes that the handshake is done, and reports false if it is too late to open. Data that
// trails the peer's disconnect can open an actor that has already stopped without a cause.
func (l *Life) Open() bool {
	if l.intent == Abort || l.cause != nil {
		return false
	}
	l.Enter(Open)
	l.opened = true
	l.owesClose = true
	return true
}

// Ask raises the intent.
func (l *Life) Ask(intent Intent) { l.intent = max(l.intent, intent) }

// Abort raises the intent to Abort. It reports false if the actor was aborted or closed already.
func (l *Life) Abort(cause error) bool {
	if l.intent == Abort || l.finalStage == Closed {
		return false
	}
	if l.HasStopped() && !l.IsTornDown() {
		l.abortCause = cause
	} else {
		l.SetCause(cause)
	}
	l.intent = Abort
	return true
}

// SetCause sets the cause, unless there is one already.
func (l *Life) SetCause(cause error) {
	if l.cause == nil {
		l.cause = cause
	}
}

// ExplainCause replaces the cause with an error that says more about it.
func (l *Life) ExplainCause(fuller error) { l.cause = fuller }

// EndWell notes that a graceful close is complete. Failures that the teardown stirs up after that
// are not causes.
func (l *Life) EndWell() { l.endedWell = true }

// Stop notes that the QP or the connection has ended, and reports whether that begins the
// teardown. The cause is nil if it is not known yet, or if there is none.
func (l *Life) Stop(cause error) (first bool) {
	if !l.endedWell && !l.IsTornDown() {
		l.SetCause(cause)
	}
	if l.HasStopped() {
		return false
	}
	l.stage = Stopping
	return true
}

// SettleCause notes that the teardown can find no further cause, and returns the final one.
func (l *Life) SettleCause() error {
	l.SetCause(l.abortCause)
	return l.cause
}

// Enter moves on to a stage, unless the actor is further along.
func (l *Life) Enter(stage Stage) {
	if stage > Delivering {
		l.finalStage = max(l.finalStage, stage)
	} else {
		l.stage = max(l.stage, stage)
	}
}
