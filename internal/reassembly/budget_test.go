package reassembly

import (
	"flag"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	// start is what a sender brings before it has a turn.
	start = 32 * kib
)

// TestMain fixes the seed, unless the command line gives another.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

type sender struct {
	Account
	told int
}

func (s *sender) WaitEnded() { s.told++ }

// ask begins a message.
func ask(b *Budget, size int) *sender {
	s := new(sender)
	b.open(&s.Account, size, 0)
	b.arrive(&s.Account, start)
	b.Ask(&s.Account, s)
	return s
}

// slow begins a message that has lost its turn with so much arrived.
func slow(b *Budget, size, arrived int) *sender {
	s := new(sender)
	b.open(&s.Account, size, 0)
	b.startTurn(&s.Account)
	b.arrive(&s.Account, arrived)
	b.park(&s.Account, 0)
	return s
}

func complete(b *Budget, s *sender) {
	b.finish(&s.Account, true)
	b.Handled(&s.Account, 0)
	b.serve()
}

func TestWhoGetsATurnAtOnce(t *testing.T) {
	for name, c := range map[string]struct {
		sizes []int
		turns []bool
	}{
		"what fits":                   {[]int{40, 40, 40}, []bool{true, true, false}},
		"nobody passes in a line":     {[]int{60, 60, 20}, []bool{true, false, false}},
		"another size passes":         {[]int{60, 60, 4}, []bool{true, false, true}},
		"one of each size, when full": {[]int{50, 50, 4, 4, 1}, []bool{true, true, true, false, true}},
		"one larger than the limit":   {[]int{1024, 1024, 4}, []bool{true, false, true}},
	} {
		b := &Budget{Limit: 100 * mib}
		var turns []bool
		for _, size := range c.sizes {
			turns = append(turns, ask(b, size*mib).HasTurn())
		}
		assert.Equal(t, c.turns, turns, name)
	}
}

func TestAFinishedMessageCountsUntilItIsHandledButAStuckHandlerStopsNobody(t *testing.T) {
	b := &Budget{Limit: 4 * mib}
	first, second, third := ask(b, 4*mib), ask(b, 4*mib), ask(b, 4*mib)
	b.finish(&first.Account, true)
	b.Tick(&first.Account, StuckAfter-1, false)
	b.serve()
	require.Zero(t, second.told)

	b.Tick(&first.Account, 1, false)
	b.serve()
	require.Equal(t, [2]int{1, 0}, [2]int{second.told, third.told})
	require.EqualValues(t, 8*mib+start, b.used)
	complete(b, second)
	assert.True(t, third.HasTurn())
	assert.EqualValues(t, 2, b.waits)
}

func TestConnectionsThatAreHeldBackStopAtHalfAndHoldUpNobodyElse(t *testing.T) {
	b := &Budget{Limit: 4 * mib}
	askHeldBack := func() *sender {
		s := new(sender)
		b.SetHeldBack(&s.Account, true)
		b.open(&s.Account, mib, 0)
		b.Ask(&s.Account, s)
		return s
	}
	first, second, third := askHeldBack(), askHeldBack(), askHeldBack()
	require.Equal(t, []bool{true, true, false}, []bool{first.HasTurn(), second.HasTurn(), third.HasTurn()})

	b.SetHeldBack(&third.Account, false)
	b.Ask(&third.Account, third)
	fourth, fifth := ask(b, mib), ask(b, mib)
	require.Equal(t, []bool{true, true, false}, []bool{third.HasTurn(), fourth.HasTurn(), fifth.HasTurn()})

	for _, s := range []*sender{third, fourth} {
		b.finish(&s.Account, true)
		b.SetHeldBack(&s.Account, true)
	}
	b.serve()
	assert.True(t, fifth.HasTurn(), "it waits for messages that cannot be delivered")
}

func TestAMessageLosesItsPlaceOnlyIfItIsHeldBackAtTheFront(t *testing.T) {
	b := &Budget{Limit: mib}
	first, stays, goesOn, last := ask(b, mib), ask(b, mib), ask(b, mib), ask(b, mib)
	b.SetHeldBack(&goesOn.Account, true)
	b.serve()
	b.SetHeldBack(&goesOn.Account, false)
	b.SetHeldBack(&stays.Account, true)
	complete(b, first)
	assert.Equal(t, []bool{false, true, false}, []bool{stays.HasTurn(), goesOn.HasTurn(), last.HasTurn()})
	assert.False(t, stays.Waiting())
	assert.Equal(t, 1, stays.told)
}

func TestSlowSendersShareHalfOfTheLimit(t *testing.T) {
	b := &Budget{Limit: 256 * mib}
	var turns []bool
	for _, size := range []int{48, 48, 48, 4} {
		s := slow(b, size*mib, mib)
		b.Ask(&s.Account, s)
		turns = append(turns, s.HasTurn())
	}
	assert.Equal(t, []bool{true, true, false, true}, turns)
	assert.True(t, ask(b, 64*mib).HasTurn())
	assert.True(t, ask(b, 64*mib).HasTurn())
}

func TestSlowSendersCannotFillTheBudgetWhileNobodyWaits(t *testing.T) {
	b := &Budget{Limit: 256 * mib}
	var senders []*sender
	for range 5 {
		senders = append(senders, ask(b, 48*mib))
	}
	for range 400 {
		for _, s := range senders {
			if s.HasTurn() {
				b.arrive(&s.Account, 100*kib)
			}
			if b.Tick(&s.Account, SlowAfter, s.HasTurn()) == Park {
				b.park(&s.Account, 0)
				b.Ask(&s.Account, s)
			}
		}
	}
	assert.LessOrEqual(t, b.used, b.Limit/2)
	assert.True(t, senders[0].HasTurn())
}

func TestVerdicts(t *testing.T) {
	const size = 64 * mib
	prompt := func(b *Budget) *sender { return ask(b, size) }
	parked := func(b *Budget) *sender { return slow(b, size, size/2+1) }
	slowTurn := func(b *Budget) *sender {
		s := slow(b, size, mib)
		b.Ask(&s.Account, s)
		return s
	}
	nobody := func(*Budget) {}
	newcomer := func(b *Budget) { require.True(t, ask(b, size).Waiting()) }
	anotherSlow := func(b *Budget) { require.True(t, slowTurn(b).Waiting()) }
	busyLink := func(b *Budget) {
		newcomer(b)
		b.arrive(&slowTurn(b).Account, 4*mib)
	}
	for name, c := range map[string]struct {
		sender  func(*Budget) *sender
		others  func(*Budget)
		brings  int
		within  time.Duration
		blocked bool
		want    Verdict
	}{
		"silent, and in nobody's way":    {sender: func(b *Budget) *sender { return ask(b, size/2) }, others: nobody, within: time.Hour, want: Keep},
		"silent":                         {sender: prompt, others: nobody, within: SlowAfter, want: Park},
		"silent for a moment":            {sender: prompt, others: newcomer, within: SlowAfter - 1, want: Keep},
		"prompt":                         {sender: prompt, others: newcomer, brings: size / 3, within: SlowAfter, want: Keep},
		"slow, with a slow line free":    {sender: prompt, others: newcomer, brings: size / 5, within: SlowAfter, want: Keep},
		"slow, with none":                {sender: prompt, others: func(b *Budget) { slowTurn(b) }, brings: size / 5, within: SlowAfter, want: Park},
		"slow in a slow turn":            {sender: slowTurn, others: anotherSlow, brings: 100 * kib, within: StuckAfter, want: Keep},
		"trickling in a slow turn":       {sender: slowTurn, others: anotherSlow, brings: 100, within: StuckAfter, want: Park},
		"holding much that nobody needs": {sender: parked, others: nobody, within: time.Hour, want: Keep},
		"holding what others need":       {sender: parked, others: newcomer, brings: 100 * kib, within: StuckAfter, want: Evict},
		"holding it, and getting on":     {sender: parked, others: newcomer, brings: mib, within: StuckAfter, want: Keep},
		"holding it, and not let on":     {sender: parked, others: newcomer, within: time.Hour, blocked: true, want: Keep},
		"starved by other slow senders":  {sender: parked, others: busyLink, within: StuckAfter, want: Keep},
	} {
		b := &Budget{Limit: size}
		s := c.sender(b)
		c.others(b)
		b.arrive(&s.Account, c.brings)
		assert.Equal(t, c.want, b.Tick(&s.Account, c.within, !c.blocked), name)
	}
}

func TestASenderThatHadToWaitIsAllowedMoreAsItBringsMore(t *testing.T) {
	b := &Budget{Limit: 4 * mib}
	first, second := ask(b, 4*mib), ask(b, 4*mib)
	require.Equal(t, 4*mib-start, first.Allowance())
	complete(b, first)
	var steps []int
	for step := second.Allowance(); step > 0; step = second.Allowance() {
		steps = append(steps, step/kib)
		b.arrive(&second.Account, step)
	}
	assert.Equal(t, []int{64, 192, 576, 1728, 1504}, steps)
}

func TestAdvancesAreSharedEvenlyAndTakenBack(t *testing.T) {
	b, accounts := &Budget{Limit: 256 * mib}, make([]Account, 200)
	for range 3 {
		for i := range accounts {
			b.RenewAdvance(&accounts[i], 2*mib)
			require.LessOrEqual(t, b.advanced, b.Limit/4)
		}
	}
	for i := range accounts {
		require.InEpsilon(t, 64*mib/len(accounts), accounts[i].Advance(), 0.05)
	}
	b.Tick(&accounts[0], advanceLife, false)
	assert.Zero(t, accounts[0].Advance(), "it went unused")

	ask(b, 256*mib)
	ask(b, 256*mib)
	b.RenewAdvance(&accounts[1], 2*mib)
	assert.Zero(t, accounts[1].Advance(), "another waits")
}

// crowd drives a budget as connections do.
type crowd struct {
	Budget
	senders []*sender
	// order is those who wait, in the order in which they asked.
	order []*sender
}

func (c *crowd) ask(s *sender) {
	if s.size > 0 && !s.hasTurn && !s.Waiting() {
		c.Ask(&s.Account, s)
		c.order = append(c.order, s)
	}
}

func (c *crowd) bring(s *sender, bytes int) {
	if s.hasTurn {
		c.arrive(&s.Account, min(bytes, s.Allowance(), int(s.size-s.arrived)))
		if s.arrived == s.size {
			c.finish(&s.Account, true)
		}
	}
}

func (c *crowd) check(t *rapid.T, sizes []int) {
	c.serve()
	var used, unfinished int64
	for _, s := range c.senders {
		used += s.held + s.finished
		unfinished += s.held
		if s.held < s.arrived {
			t.Fatalf("%d bytes have arrived, and only %d are counted", s.arrived, s.held)
		}
	}
	require.Equal(t, used, c.used)
	// Each size has three lines, which may pass the limit while up to half of it is parked.
	// All of those turns may then be parked too, and the slow line starts one more.
	var oneOfEach int64
	for _, size := range sizes {
		oneOfEach += int64(size)
	}
	require.LessOrEqual(t, unfinished, c.Limit*3/2+4*oneOfEach+int64(len(c.senders))*start)

	passed := map[*line]bool{}
	c.order = slices.DeleteFunc(c.order, func(s *sender) bool {
		if s.Waiting() {
			passed[&s.waitsIn.bySize[sizeClass(s.size)]] = true
		} else if s.hasTurn {
			require.False(t, passed[s.lastLine], "a message passed another in its line")
		}
		return !s.Waiting()
	})
}

func TestWhateverSendersDoTheBudgetHoldsAndEveryMessageCanFinish(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := &crowd{Budget: Budget{Limit: rapid.Int64Range(kib, 64*mib).Draw(t, "limit")}, senders: make([]*sender, 16)}
		for i := range c.senders {
			c.senders[i] = new(sender)
		}
		sizes := rapid.SliceOfN(rapid.IntRange(smallMessage+1, 16*mib), 1, 3).Draw(t, "sizes")
		for range 300 {
			s := c.senders[rapid.Uint64().Draw(t, "sender")*0x9e3779b97f4a7c15>>32%uint64(len(c.senders))]
			step := rapid.IntRange(0, 22).Draw(t, "step")
			switch {
			case !s.Busy():
				c.open(&s.Account, sizes[step%len(sizes)], 0)
				c.arrive(&s.Account, start)
				c.ask(s)
			case step < 6:
				c.bring(s, rapid.IntRange(1, 16*mib).Draw(t, "bytes"))
			case step < 14:
				switch c.Tick(&s.Account, StuckAfter, !s.Waiting() && s.size > 0) {
				case Keep:
				case Park:
					c.park(&s.Account, rapid.IntRange(0, s.Allowance()).Draw(t, "on their way"))
				case Evict:
					c.finish(&s.Account, false)
				}
			case step < 17:
				c.ask(s)
			case step < 20:
				c.Handled(&s.Account, 0)
			case step < 22:
				c.SetHeldBack(&s.Account, !s.heldBack)
			default:
				c.finish(&s.Account, false)
			}
			c.check(t, sizes)
		}

		// From here on all behave, and no time passes.
		for round := 0; c.used > 0; round++ {
			require.Less(t, round, 1000, "messages wait for each other")
			for _, s := range c.senders {
				c.ask(s)
				c.bring(s, 16*mib)
				c.Handled(&s.Account, 0)
				c.serve()
			}
		}
		require.Zero(t, c.parked|c.slowTurns|c.unusedTurns|int64(c.prompt.waiting|c.slow.waiting|c.heldBack.waiting))
	})
}
