package queues

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// countingSRQ counts the times that its limit event was armed.
type countingSRQ struct {
	provider.SRQ
	armed atomic.Int32
	// onArm runs first, if it is set.
	onArm func()
}

func (s *countingSRQ) SetLimit(int) error {
	if s.onArm != nil {
		s.onArm()
	}
	s.armed.Add(1)
	return nil
}

func (b *bench) newShared(t *testing.T, depth int) *sharedQueue {
	return b.newSharedOn(t, depth, &countingSRQ{})
}

func (b *bench) newSharedOn(t *testing.T, depth int, srq provider.SRQ) *sharedQueue {
	q := &sharedQueue{receives: newReceives(0, 64), device: b.d, spec: sharedSpec{depth: depth, size: 64}, raw: srq}
	q.queue = 1
	buffers, err := b.d.getReceiveBuffers(q.spec.firstBuffers(), 64)
	require.NoError(t, err)
	q.addBuffers(buffers)
	q.attach()
	return q
}

func TestASharedQueueGrowsWithItsLinksUpToItsDepth(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		q := b.newShared(t, 1000)
		for links := 1; links <= 800; links++ {
			b.newLink(t, 8, q)
			b.pass(time.Millisecond)
			require.GreaterOrEqual(t, len(b.receives), min(links*3/2, 1000))
			require.LessOrEqual(t, len(b.receives), min(max(3*links, firstSharedBuffers), 1000))
		}
	})
}

func TestASharedQueueGrowsUnderLoadAndSaysWhenInboxesHoldMostOfIt(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		o := b.newLink(t, 8, b.newShared(t, 200))
		for taken := 1; taken <= 200; taken++ {
			b.take(o)()
			b.pass(time.Millisecond)
			require.Equal(t, taken > 150, o.link.ReceivesAreLow(), "with %d lent", taken)
		}
		require.Empty(t, b.receives)
		b.d.set.SweepingSince(time.Now())
		b.pass(time.Second)
		o.repost()
		assert.Len(t, b.receives, 200)
		assert.False(t, o.link.ReceivesAreLow())
		assert.True(t, o.link.RanDry(), "since the last sweep")
		b.d.set.SweepingSince(time.Now())
		assert.False(t, o.link.RanDry())
	})
}

func TestAReceiveThatCompletesForNoLinkIsPostedAgainOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		o := b.newLink(t, 8, b.newShared(t, 8))
		complete := b.take(o)
		o.link.unroute()
		complete()
		b.d.submit()
		assert.Len(t, b.receives, 8)
		assert.Empty(t, o.lent)
	})
}

func TestTheLimitEventGrowsASharedQueueAndIsArmedAgain(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		q := b.newShared(t, 1000)
		q.limitReached()
		q.limitReached()
		b.pass(frozenAfter / 2)
		assert.Len(t, b.receives, 2*firstSharedBuffers)
		b.pass(time.Minute)
		assert.EqualValues(t, 3, q.raw.(*countingSRQ).armed.Load(), "an event that came during a watch is not lost")
	})
}

func TestOnlyLinksThatShowNoLifeAreEndedWhenASharedQueueFreezes(t *testing.T) {
	for name, thaws := range map[string]bool{"it stays frozen": false, "a message ends meanwhile": true} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, b *bench) {
				q := b.newShared(t, 2)
				healthy, unconnected := b.newLink(t, 8, q), b.newLink(t, 8, q)
				holders := []*owner{b.newLink(t, 8, q), b.newLink(t, 8, q)}
				for _, o := range append(holders, healthy) {
					b.take(o)()
					o.repost()
				}
				b.take(holders[0])
				finish := b.take(holders[1])
				q.limitReached()

				b.pass(frozenAfter + time.Millisecond)
				require.Len(t, b.sends, 3, "a probe for each link that is known to be connected")
				assert.True(t, healthy.link.RanDry())
				b.d.set.complete(&verbs.Completion{ID: healthy.link.sendID})
				if thaws {
					finish()
				}
				b.pass(shortestAnswerWait - 2*time.Millisecond)
				require.NoError(t, holders[0].broke)
				b.pass(2 * time.Millisecond)

				assert.NoError(t, healthy.broke)
				assert.NoError(t, unconnected.broke)
				for _, o := range holders {
					if thaws {
						assert.NoError(t, o.broke)
					} else {
						assert.ErrorIs(t, o.broke, ErrSilentPeer)
					}
				}
			})
		})
	}
}

// probed returns links that share a queue of that depth, and have just been probed.
func (b *bench) probed(t *testing.T, depth, links int) []*owner {
	q, owners := b.newShared(t, depth), make([]*owner, links)
	for i := range owners {
		owners[i] = b.newLink(t, 8, q)
		b.take(owners[i])()
		owners[i].repost()
	}
	q.limitReached()
	b.pass(frozenAfter + time.Millisecond)
	require.Len(t, b.sends, links)
	return owners
}

// A burst raises the limit event too, and a device takes its time over thousands of probes.
func TestNoLinkIsEndedWhileProbesAreStillBeingAnswered(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		owners := b.probed(t, 4, 40)
		for _, o := range owners {
			b.pass(frozenAfter / 2)
			require.NoError(t, o.broke)
			b.d.set.complete(&verbs.Completion{ID: o.link.sendID})
		}
	})
}

func TestSilentLinksAreEndedOnlyIfTheyAreEnoughToHoldTheQueue(t *testing.T) {
	for silent, ended := range map[int]bool{1: false, 6: false, 7: true} {
		inBubble(t, func(t *testing.T, b *bench) {
			owners := b.probed(t, 8, 20)
			for _, o := range owners[silent:] {
				b.d.set.complete(&verbs.Completion{ID: o.link.sendID})
			}
			b.pass(time.Minute)
			for i, o := range owners {
				assert.Equal(t, ended && i < silent, o.broke != nil, "link %d, with %d silent", i, silent)
			}
		})
	}
}

func TestSilentLinksGetFourOfTheirACKTimeouts(t *testing.T) {
	for exponent, limit := range map[uint8]time.Duration{0: shortestAnswerWait, 17: 4 * 537 * time.Millisecond, 31: longestAnswerWait} {
		inBubble(t, func(t *testing.T, b *bench) {
			b.ackTimeout = exponent
			owners := b.probed(t, 4, 4)
			b.pass(limit - 2*time.Millisecond)
			require.NoError(t, owners[0].broke, "before %v", limit)
			b.pass(frozenAfter)
			assert.ErrorIs(t, owners[0].broke, ErrSilentPeer, "after %v", limit)
		})
	}
}

func TestTheLimitEventIsFirstArmedOnceTheQueueHasItsReceives(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		postedAtArm := make(chan int, 1)
		b.newSharedOn(t, 8, &countingSRQ{onArm: func() { postedAtArm <- len(b.receives) }})
		assert.Equal(t, 8, <-postedAtArm)
	})
}

func TestTheDefaultDepthIsCappedInBytes(t *testing.T) {
	for _, c := range []struct{ limit, size, want int }{
		{bufpool.Unlimited, 8 << 10, 1023}, {bufpool.Unlimited, 4 << 20, 16}, {bufpool.Unlimited, 1 << 30, 2}, {8 << 20, 8 << 10, 256},
	} {
		traits := Traits{Budgets: bufpool.Budgets{bufpool.NewBudget(int64(c.limit), "")}}
		assert.Equal(t, c.want, traits.SharedDepth(c.size), "%+v", c)
	}
}
