package reactor

import "time"

// Forever is the Spin of a reactor that never parks.
const Forever = time.Duration(1<<63 - 1)

// mostSkipped bounds how long spinning stays off after it has stopped paying.
const mostSkipped = 255

// spinner decides whether a reactor that has run out of work keeps polling.
//
// Spinning pays only if the next message comes soon, and on a machine short of
// cores it delays the very peer that would send it. So each spin that finds no
// message makes the reactor skip twice as many of the following ones.
type spinner struct {
	limit time.Duration

	active        bool
	began         time.Duration
	messages      uint64
	skip, penalty int
}

// goOn reports whether to poll again. messages counts all that were ever received.
func (s *spinner) goOn(now time.Duration, messages uint64) bool {
	if s.limit == 0 || s.limit == Forever {
		return s.limit == Forever
	}
	if s.active && messages != s.messages {
		s.active, s.penalty = false, s.penalty/2
	}
	switch {
	case s.active && now-s.began >= s.limit:
		s.penalty = min(2*s.penalty+1, mostSkipped)
		s.active, s.skip = false, s.penalty
	case s.active:
	case s.skip == 0:
		s.active, s.began, s.messages = true, now, messages
	case messages != s.messages:
		s.skip, s.messages = s.skip-1, messages
	}
	return s.active
}
