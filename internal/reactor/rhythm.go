package reactor

import "time"

const (
	// steadyTurns is how many turns in a row must answer their messages before the reactor counts as working alone.
	steadyTurns = 16
	// After a longer sleep than this, what a wake-up costs does not matter.
	longSleep = 5 * time.Millisecond
)

// rhythm tells whether an inline reactor works alone, answering messages as they
// come, or with other goroutines. The runtime does not say whether a callback has readied one.
type rhythm struct {
	in, out uint64
	steady  int
	// helped is set when another goroutine has queued work, which may be waiting for an answer.
	helped bool
}

func (h *rhythm) alone() bool { return h.steady == steadyTurns }

func (h *rhythm) sawHelp() { h.helped, h.steady = true, 0 }

func (h *rhythm) slept(d time.Duration) {
	if d > longSleep {
		h.steady = 0
	}
}

// handedOff takes the traffic so far, and reports whether the latest messages are likely to have gone on to another goroutine.
func (h *rhythm) handedOff(t *Traffic) (likely bool) {
	received, answered := t.MessagesIn != h.in, t.MessagesOut != h.out
	h.in, h.out = t.MessagesIn, t.MessagesOut
	if received && answered {
		h.steady = min(h.steady+1, steadyTurns)
	} else if received {
		likely, h.helped, h.steady = h.helped, false, 0
	}
	return likely
}
