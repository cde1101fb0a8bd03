// Package window decides how many bytes of READs and WRITEs may be under way on one connection.
//
// Too few leave a fast or a long link idle. Too many form a queue, in which pings and other
// transfers wait. So a window holds what the path delivers in two of its shortest round trips and a
// little more. While the window is what limits the rate, that rule doubles it. Once the path is the
// limit, the window stays.
//
// The package has no lock, and its caller supplies the clock.
package window

import "time"

const (
	// Largest is the size beyond which no window grows by itself.
	Largest = 256 << 20

	// A round trip that has not been matched for staleAfter may belong to an earlier path.
	staleAfter = 10 * time.Second
	// A request under smallestTimed is not worth two readings of the clock.
	smallestTimed = 4 << 10

	// A slice is a share of the window, so that a device with a shallow queue can still fill it.
	slicesPerWindow = 8
	smallestSlice   = 4 << 10
	usualSlice      = 256 << 10
	largestSlice    = 4 << 20
)

// Clock returns the present time.
type Clock func() time.Time

// Window counts the bytes in flight on a connection, and limits them. Make one with [New].
type Window struct {
	least, most int
	slack       time.Duration
	size        int
	inFlight    int
	// shortest is the shortest round trip, which was seen at shortestAt. It is 0 if none has been.
	shortest   time.Duration
	shortestAt time.Time
	timed      timing
}

// timing is the one request whose round trip is being measured.
type timing struct {
	began time.Time
	// bytes were in flight once the request had started, and left of them have yet to finish.
	bytes, left int
}

// Rule says how a window follows its path.
type Rule struct {
	// Least is the size at which it starts, and below which it never falls.
	Least int
	// Slack is how long the host may take to post more without the link falling idle. Whatever
	// follows the requests waits that much longer.
	Slack time.Duration
}

// New returns a window of fixed bytes or, if fixed is 0, one that follows the rule.
func New(rule Rule, fixed int) Window {
	if fixed > 0 {
		return Window{least: fixed, most: fixed, size: fixed}
	}
	return Window{least: rule.Least, most: Largest, slack: rule.Slack, size: rule.Least}
}

// Size returns the present limit.
func (w *Window) Size() int { return w.size }

// InFlight returns the bytes that have started and have not finished.
func (w *Window) InFlight() int { return w.inFlight }

// HasRoom reports whether another request may start.
func (w *Window) HasRoom() bool { return w.inFlight < w.size }

// SliceSize returns the most bytes that one request should have.
func (w *Window) SliceSize() int {
	usual := min(max(w.size/slicesPerWindow, usualSlice), largestSlice)
	// Even a small window has room for a slice that moves, and one that waits to follow it.
	return max(min(usual, w.size/2), smallestSlice)
}

// Start counts a request of size bytes.
func (w *Window) Start(size int, now Clock) {
	wasIdle := w.inFlight == 0
	w.inFlight += size
	if w.timed.left > 0 || size < smallestTimed {
		return
	}
	began := now()
	// Only an idle path shows its true round trip, so only then can the old one be forgotten.
	if wasIdle && began.Sub(w.shortestAt) > staleAfter {
		w.shortest = 0
		w.size = w.least
	}
	w.timed = timing{began: began, bytes: w.inFlight, left: w.inFlight}
}

// Finish ends a request of size bytes. Requests should finish in about the order of their starts.
func (w *Window) Finish(size int, now Clock) {
	w.inFlight -= size
	if w.timed.left <= 0 {
		return
	}
	w.timed.left -= size
	if w.timed.left <= 0 {
		w.resize(now())
	}
}

// resize fits the window to the request that has been timed, which finished at the given time.
func (w *Window) resize(at time.Time) {
	took := max(at.Sub(w.timed.began), 1)
	if w.shortest == 0 || took <= w.shortest {
		w.shortest = took
		w.shortestAt = at
	}
	rate := float64(w.timed.bytes) / float64(took)
	wanted := int(min(rate*float64(2*w.shortest+w.slack), float64(w.most)))
	// A sender that leaves the window half empty says nothing of what the path could take.
	wasFilled := w.timed.bytes >= w.size/2
	if wanted > w.size || wasFilled {
		w.size = max(wanted, w.size-w.size/4, w.least)
	}
}
