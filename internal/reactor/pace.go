package reactor

import "time"

// Forever is the Spin of a reactor that never sleeps.
const Forever = time.Duration(1<<63 - 1)

const (
	// steadyPasses is how many passes in a row it takes to start blocking, or to stop.
	steadyPasses = 16
	// After a longer sleep than this, what a wake-up costs does not matter.
	longSleep = 5 * time.Millisecond
	// To go back to parking, Linux walks every descriptor that the epoll set leads to, which takes a
	// millisecond for 10,000 sockets. The reactor then parks for parkingFactor times as long, up to longestParking.
	parkingFactor  = 100
	longestParking = time.Second
	// mostPenalty bounds how many spins are skipped for each spin's worth of time that was wasted.
	mostPenalty = 255
	// mostOverrun bounds how many spins' worth one can waste, so that a stopped process soon spins again.
	mostOverrun = 16
)

// pace decides how a reactor that has run out of work waits for more. It has two rules:
//
//   - If its messages have gone on to other goroutines, it parks at once, which gives them its thread.
//   - If its callbacks answer them as they come, it keeps its thread, and sleeps in the kernel.
//
// In either case but the first it spins beforehand, as long as that has been finding messages.
type pace struct {
	spinner
	in, out uint64
	// helped is set when another goroutine has sent, and so may be waiting for an answer.
	// The runtime does not say whether a callback has readied a goroutine, so that is the guess.
	helped bool
	steady int
	blocks bool
	// parksUntil is the earliest time to block again.
	parksUntil time.Duration
}

// judge follows each pass, and reports whether that is likely to have readied a goroutine of the
// user's. A pass that has given workers much to do counts as answered, though their answers come later.
func (p *pace) judge(t *Traffic, loadedWorkers bool) (handedOff bool) {
	received, answered := t.MessagesIn != p.in, t.MessagesOut != p.out
	p.in, p.out = t.MessagesIn, t.MessagesOut
	if received {
		p.succeed()
	}
	switch {
	case received && (answered || loadedWorkers):
		p.helped = false
		p.add(1)
	case received:
		handedOff, p.helped = p.helped, false
		p.add(-1)
	}
	return handedOff
}

// sentByOthers notes that the messages sent since the last pass answered nothing.
func (p *pace) sentByOthers(t *Traffic) { p.helped, p.out = true, t.MessagesOut }

// awaited notes that the messages since the last pass were those of a goroutine that polled while it waited.
func (p *pace) awaited(t *Traffic) { p.in, p.out = t.MessagesIn, t.MessagesOut }

func (p *pace) slept(d time.Duration) {
	if d > longSleep {
		p.add(-steadyPasses)
	}
}

// wantsToBlock reports whether a sleep that begins now should be in the kernel.
func (p *pace) wantsToBlock(now time.Duration) bool { return p.blocks && now >= p.parksUntil }

// wentBackToParking notes when that change began and ended.
func (p *pace) wentBackToParking(began, ended time.Duration) {
	p.parksUntil = ended + min(parkingFactor*(ended-began), longestParking)
}

func (p *pace) add(evidence int) {
	p.steady = min(max(p.steady+evidence, 0), steadyPasses)
	p.blocks = p.steady == steadyPasses || p.blocks && p.steady > 0
}

// givesWay reports whether other goroutines need the thread, or are about to, so that the reactor should not spin.
func (p *pace) givesWay(handedOff bool) bool { return (handedOff || p.helped) && !p.keepsThread() }

// keepsThread reports whether the reactor must yield to the goroutines that it readies, since it will not park.
func (p *pace) keepsThread() bool { return p.blocks || p.limit == Forever }

// spinner decides whether a goroutine that has run out of work keeps polling. That pays only if the
// next message comes soon, so each spin that finds none in time doubles the number that are skipped.
type spinner struct {
	limit time.Duration

	// active is set from the first poll that finds nothing, at the time began, until the spin succeeds or fails.
	active bool
	began  time.Duration
	// skip is how many more messages pass without a spin, and messages their count when one last did.
	skip, penalty int
	messages      uint64
}

// allows reports whether to spin. messages counts all that were ever received.
func (s *spinner) allows(messages uint64) bool {
	allowed := s.limit > 0 && s.skip == 0
	if s.skip > 0 && messages != s.messages {
		s.skip--
	}
	s.messages = messages
	return allowed
}

func (s *spinner) begin(now time.Duration) { s.active, s.began = true, now }

// goOnUntil fails a spin that has passed its limit, even if the next poll would find a message:
// other work had the CPU meanwhile, and a sleeper would have been given it back sooner.
func (s *spinner) goOnUntil(now time.Duration) {
	if spun := now - s.began; spun >= s.limit {
		s.fail(int(min(spun/s.limit, mostOverrun)))
	}
}

// succeed ends the spin, if there is one, with a message.
func (s *spinner) succeed() {
	if s.active {
		s.active = false
		s.penalty /= 2
	}
}

// giveUp ends the spin, if there is one, because other work has come.
func (s *spinner) giveUp() {
	if s.active {
		s.fail(1)
	}
}

// fail ends a spin that has wasted so many times its limit.
func (s *spinner) fail(wasted int) {
	s.active = false
	s.penalty = min(2*s.penalty+1, mostPenalty)
	s.skip = s.penalty * wasted
}
