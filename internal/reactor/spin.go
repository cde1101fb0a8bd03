package reactor

import "time"

// Forever is the Spin of a reactor that never sleeps.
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

// found reports whether a spin has met a message. messages counts all that were ever received.
func (s *spinner) found(messages uint64) bool { return s.active && messages != s.messages }

// judge ends a spin. One that overran its limit has failed even if it found a
// message: the thread was most likely preempted, by the work that it was holding up.
func (s *spinner) judge(now time.Duration) {
	if s.active = false; now-s.began < s.limit {
		s.penalty /= 2
		return
	}
	s.penalty = min(2*s.penalty+1, mostSkipped)
	s.skip = s.penalty
}

// goOn reports whether to poll again.
func (s *spinner) goOn(now time.Duration, messages uint64) bool {
	switch {
	case s.limit == 0 || s.limit == Forever:
		return s.limit == Forever
	case s.active && now-s.began >= s.limit:
		s.judge(now)
	case s.active:
	case s.skip == 0:
		s.active, s.began, s.messages = true, now, messages
	case messages != s.messages:
		s.skip, s.messages = s.skip-1, messages
	}
	return s.active
}
