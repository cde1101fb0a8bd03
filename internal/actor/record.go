package actor

import "time"

const (
	// quickPass is how long the callbacks of one pass may hold the loop. One run that takes longer has overrun.
	quickPass = 200 * time.Microsecond
	// blockedAfter is when a run that has not ended counts as blocked.
	blockedAfter = time.Millisecond
	// longestBlock is how long such a run holds the loop before the watchdog takes its turn.
	longestBlock = watchEvery + blockedAfter
	// An overrun adds one to an actor's debt for each debtUnit that it took, and each callback pays one off.
	// The actor keeps to other workers while it owes more than allowedDebt, which covers an interrupt.
	debtUnit    = time.Microsecond
	allowedDebt = 500
	// mostDebt is what the longest block costs. It bounds the debt too, since on a busy host quick callbacks overrun now and then.
	mostDebt = int64(longestBlock / debtUnit)
	// A new actor runs its first callbacks on other workers, so that one which always blocks never holds the loop.
	trialCallbacks = 8
	// Each time that the turn has to be taken from an actor doubles those sums for it, up to
	// mostDoublings times, until it is forgivenAfter callbacks clear of debt.
	mostDoublings = 5
	forgivenAfter = 100_000
)

// record is how long an actor's callbacks have been taking. It decides whether the reactor runs them itself, which is
// quickest for the actor, or leaves them to other workers, which is safest for the loop's other actors.
type record struct {
	// debt falls by one with each callback, and so below zero while the actor behaves.
	debt int64
	// cost is the usual length of a callback.
	cost      time.Duration
	doublings uint8
}

func newRecord() record { return record{debt: allowedDebt + trialCallbacks} }

// fits reports whether the reactor can afford the actor in a pass that has so many completions.
func (r *record) fits(completions int) bool { return r.debt <= allowedDebt && r.isQuick(completions) }

// isQuick is fits by the usual length of a callback alone.
func (r *record) isQuick(completions int) bool { return r.cost*time.Duration(completions) <= quickPass }

// timed notes the length of a run that had so many callbacks.
func (r *record) timed(took time.Duration, callbacks int64) {
	each := min(took/time.Duration(max(callbacks, 1)), 2*quickPass)
	r.cost = (r.cost + 3*each) / 4
	if took <= quickPass {
		return
	}
	r.forgive()
	owed := min(int64(took/debtUnit), mostDebt) << r.doublings
	r.debt = min(max(r.debt, 0)+owed, mostDebt<<r.doublings)
}

// blocked notes that the turn has been taken from the present run.
func (r *record) blocked() {
	r.forgive()
	r.doublings = min(r.doublings+1, mostDoublings)
}

func (r *record) forgive() {
	if r.debt < -forgivenAfter {
		r.doublings = 0
	}
}
