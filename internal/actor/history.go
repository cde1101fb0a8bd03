package actor

import "time"

const (
	// passBudget is how long the callbacks of one pass may hold the reactor, all together. A single
	// run that takes longer is slow.
	passBudget = 200 * time.Microsecond

	// debtUnit sets the price of a slow run: the actor's debt grows by one for each debtUnit that
	// the run took. Each later callback pays off one.
	debtUnit = time.Microsecond
	// allowedDebt is the most that an actor may owe and still run on the reactor. It is large
	// enough to forgive a run that an interrupt made slow.
	allowedDebt = 500
	// maxDebt is the price of the longest block. It also caps the whole debt, because on a busy
	// host even quick callbacks are slow now and then.
	maxDebt = int64(longestBlock / debtUnit)
	// trialCallbacks is how many callbacks a new actor runs on workers first, so that an actor
	// which always blocks never holds the reactor.
	trialCallbacks = 8

	// maxDoublings bounds how often an actor's price and cap are doubled. They are doubled each
	// time the watchdog has to take the turn from the actor.
	maxDoublings = 5
	// forgivenAfter is how many callbacks an actor must run free of debt to undo the doublings.
	forgivenAfter = 100_000
)

// history records how long an actor's callbacks have been taking. It decides whether the reactor
// runs them itself, which is quickest for the actor, or leaves them to workers, which is safest for
// the loop's other actors. The actor's lock guards it.
type history struct {
	// debt rises with each slow run and falls by one with each callback. It goes below zero while
	// the actor stays quick.
	debt int64
	// cost is the usual length of one callback, as a moving average.
	cost time.Duration
	// doublings is the power of two by which the price of a slow run is multiplied.
	doublings uint8
}

// newHistory starts an actor just far enough in debt to keep its first callbacks on workers.
func newHistory() history { return history{debt: allowedDebt + trialCallbacks} }

// fits reports whether the reactor can afford the actor in a pass of that many completions.
func (h *history) fits(completions int) bool {
	return h.debt <= allowedDebt && h.isQuick(completions)
}

// isQuick reports whether that many callbacks of the actor's usual length fit in one pass.
func (h *history) isQuick(completions int) bool {
	return h.cost*time.Duration(completions) <= passBudget
}

// noteRun records a timed run of that many callbacks.
func (h *history) noteRun(took time.Duration, callbacks int64) {
	// The latest sample weighs three quarters. It is capped, so that the average soon recovers from
	// one very long run.
	each := min(took/time.Duration(max(callbacks, 1)), 2*passBudget)
	h.cost = (h.cost + 3*each) / 4
	if took <= passBudget {
		return
	}
	h.forgiveIfDue()
	price := min(int64(took/debtUnit), maxDebt) << h.doublings
	h.debt = min(max(h.debt, 0)+price, maxDebt<<h.doublings)
}

// noteBlocked records that the watchdog has taken the turn from the present run.
func (h *history) noteBlocked() {
	h.forgiveIfDue()
	h.doublings = min(h.doublings+1, maxDoublings)
}

func (h *history) forgiveIfDue() {
	if h.debt < -forgivenAfter {
		h.doublings = 0
	}
}
