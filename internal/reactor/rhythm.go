package reactor

import "time"

const (
	// steadyTurns is how much evidence it takes to start blocking.
	steadyTurns = 16
	// After a longer sleep than this, what a wake-up costs does not matter.
	longSleep = 5 * time.Millisecond
	// A pooled reactor that receives this many messages between two sleeps is under load.
	burst = 8
)

// rhythm watches the traffic to tell when the reactor should sleep by blocking.
// The runtime does not say whether a callback has readied a goroutine, so that is guessed here too.
type rhythm struct {
	in, out uint64
	steady  int
	blocks  bool
	// helped is set when another goroutine has queued work, which may be waiting for an answer.
	helped bool
}

func (h *rhythm) add(evidence int) {
	h.steady = min(max(h.steady+evidence, 0), steadyTurns)
	h.blocks = h.steady == steadyTurns || h.blocks && h.steady > 0
}

func (h *rhythm) slept(d time.Duration) {
	if d > longSleep {
		h.add(-steadyTurns)
	}
}

// sawHelp and handedOff are for an inline reactor, which blocks while it answers all messages by itself.
func (h *rhythm) sawHelp() {
	h.helped = true
	h.add(-steadyTurns)
}

// handedOff reports whether the latest messages are likely to have gone on to another goroutine.
func (h *rhythm) handedOff(t *Traffic) (likely bool) {
	received, answered := t.MessagesIn != h.in, t.MessagesOut != h.out
	h.in, h.out = t.MessagesIn, t.MessagesOut
	if received && answered {
		h.add(1)
	} else if received {
		likely, h.helped = h.helped, false
		h.add(-steadyTurns)
	}
	return likely
}

// weighLoad is for a pooled reactor that is about to sleep. It blocks under load, where Go's poller
// would wake a thread for events that the reactor has already seen. A lone message is quicker through the poller.
func (h *rhythm) weighLoad(t *Traffic) {
	if t.MessagesIn-h.in >= burst {
		h.add(4)
	} else {
		h.add(-1)
	}
	h.in = t.MessagesIn
}
