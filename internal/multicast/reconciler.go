package multicast

import "time"

// Reconciler compares what the user has asked for in one group with what the connection manager
// (CM) has joined, and says whether to join or to leave so that the two come to match.
//
// It has no lock, makes no calls and reads no clock. Its owner reports each event through a method,
// and then calls [Reconciler.Next] and does what that returns. The zero value is a group that is
// neither wanted nor joined.
type Reconciler struct {
	user userState
	cm   cmState
	// calling is set from a Join or Leave action until the owner reports that the call has
	// returned. The CM's events do not wait for that: the answer to a join can come first.
	calling bool

	backoff Backoff
	// delay is the length of the latest wait before a rejoin, and retryAt is when that wait ends.
	delay   time.Duration
	retryAt time.Time
}

// userState is how far the user's request has been met.
type userState uint8

const (
	unwanted     userState = iota // The user has no membership of the group.
	firstJoining                  // The user waits for the result of the first join.
	member                        // The CM has confirmed the latest join.
	rejoining                     // The membership was lost, and is to be joined again.
)

// cmState is what the CM has been asked for.
type cmState uint8

const (
	// notJoined means that the CM has nothing to leave.
	notJoined cmState = iota
	// joinCurrent means that the CM has a join, confirmed or not, for the user's present
	// membership.
	joinCurrent
	// joinStale means that the CM's join has failed, or was made for a membership that has ended.
	// It must be left before the group can be joined again, and its events are ignored.
	joinStale
)

// Backoff says how long to wait before a lost group is joined again. The wait starts at Initial,
// and doubles after each failure up to Max. If Initial is negative, a loss ends the membership.
type Backoff struct{ Initial, Max time.Duration }

// Action is what the owner of a [Reconciler] must do next.
type Action uint8

const (
	// None means that there is nothing to do until the next event.
	None Action = iota
	// Join means that the owner must ask the CM to join the group, and then report JoinRequested or
	// JoinFailed.
	Join
	// Leave means that the owner must ask the CM to leave the group, and then report Left.
	Leave
	// Wait means that the owner must call Next again at RetryAt.
	Wait
	// Forget means that the group is neither wanted nor joined, so the Reconciler can be discarded.
	Forget
)

// Loss is what a failure means for the user's membership.
type Loss uint8

const (
	// Ignored means that the failure concerns a join that had already been given up.
	Ignored Loss = iota
	// FirstJoinFailed means that the membership ends, with the failure as the result of its join.
	FirstJoinFailed
	// Ended means that an established membership ends, because its Backoff allows no rejoin.
	Ended
	// Rejoining means that the membership goes on, and that the group will be joined again.
	Rejoining
)

// Next returns the action that is due at the time now. It returns no Join or Leave while an earlier
// one is unfinished.
func (r *Reconciler) Next(now time.Time) Action {
	switch {
	case r.calling || r.cm == joinCurrent:
		return None
	case r.cm == joinStale:
		r.calling = true
		return Leave
	case r.user == unwanted:
		return Forget
	case now.Before(r.retryAt):
		return Wait
	}
	r.cm = joinCurrent
	r.calling = true
	return Join
}

// RetryAt returns the time at which a [Wait] ends.
func (r *Reconciler) RetryAt() time.Time { return r.retryAt }

// HasCurrentJoin reports whether the CM has a join for the user's present membership. While it has
// none, the owner must ignore the CM's events for the group.
func (r *Reconciler) HasCurrentJoin() bool { return r.cm == joinCurrent }

// NeedsLeave reports whether the CM has any join, which an endpoint must leave as it closes.
func (r *Reconciler) NeedsLeave() bool { return r.cm != notJoined }

// Want starts a membership. It returns [ErrJoined] if the user already has one.
func (r *Reconciler) Want(backoff Backoff) error {
	if r.user != unwanted {
		return ErrJoined
	}
	r.user = firstJoining
	r.backoff = backoff
	r.resetBackoff()
	return nil
}

// Unwant ends the user's membership, if there is one. A later membership gets a join of its own,
// since it may be send-only where the ended membership was not, or the reverse.
func (r *Reconciler) Unwant() {
	r.user = unwanted
	if r.cm == joinCurrent {
		r.cm = joinStale
	}
}

// JoinRequested reports that the call for a [Join] has succeeded. The CM's answer is a separate
// event: Confirmed or Lost.
func (r *Reconciler) JoinRequested() { r.calling = false }

// JoinFailed reports that the call for a [Join] has failed, so that there is nothing to leave.
func (r *Reconciler) JoinFailed(now time.Time) Loss {
	loss := r.Lost(now)
	r.cm = notJoined
	r.calling = false
	return loss
}

// Left reports that the call for a [Leave] has returned, whether or not it succeeded.
func (r *Reconciler) Left() {
	r.cm = notJoined
	r.calling = false
}

// Confirmed reports the CM's answer that the endpoint is in the group. It returns true if that
// restores a membership that had been lost.
func (r *Reconciler) Confirmed() (restored bool) {
	if r.cm != joinCurrent {
		return false
	}
	restored = r.user == rejoining
	r.user = member
	r.resetBackoff()
	return restored
}

// Lost reports that the CM has refused the join, or that the endpoint has dropped out of the group.
func (r *Reconciler) Lost(now time.Time) Loss {
	if r.cm != joinCurrent {
		return Ignored
	}
	r.cm = joinStale
	switch {
	case r.user == firstJoining:
		r.user = unwanted
		return FirstJoinFailed
	case r.backoff.Initial < 0:
		r.user = unwanted
		return Ended
	}
	r.user = rejoining
	r.delay = min(max(2*r.delay, r.backoff.Initial), r.backoff.Max)
	r.retryAt = now.Add(r.delay)
	return Rejoining
}

// NetworkRestored reports that the endpoint's interface works again, which ends any wait before a
// rejoin. It returns false if the membership is not being joined again, and so is not affected.
func (r *Reconciler) NetworkRestored() bool {
	r.resetBackoff()
	return r.user == rejoining
}

func (r *Reconciler) resetBackoff() {
	r.delay = 0
	r.retryAt = time.Time{}
}
