package reactor

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAReactorKeepsItsThreadOnlyWhileItsMessagesAreAnswered(t *testing.T) {
	var p idlePolicy
	var traffic Traffic
	turns := func(n int, answers uint64) {
		for range n {
			traffic.MessagesIn++
			traffic.MessagesOut += answers
			require.False(t, p.notePass(&traffic, false))
		}
	}
	turns(steadyPasses-1, 1)
	assert.False(t, p.blocks)
	turns(1, 1)
	assert.True(t, p.blocks)
	turns(1, 0)
	assert.True(t, p.blocks, "one exception is not worth the system calls of a change")
	turns(steadyPasses, 0)
	assert.False(t, p.blocks)

	turns(steadyPasses, 1)
	p.noteSleep(2 * longSleep)
	assert.False(t, p.blocks)
}

func TestGoingBackToParkingTakesAtMostAHundredthOfTheTime(t *testing.T) {
	for _, cost := range []time.Duration{4 * time.Microsecond, 1300 * time.Microsecond} {
		var p idlePolicy
		var now, spent time.Duration
		var blockedBursts int
		const bursts = 10_000
		for range bursts {
			p.addScore(steadyPasses)
			blocking := p.wantsToBlock(now)
			now += 2 * longSleep
			p.noteSleep(2 * longSleep)
			if blocking {
				p.noteReturnToParking(now, now+cost)
				now += cost
				spent += cost
				blockedBursts++
			}
		}
		assert.LessOrEqual(t, spent, now/100+cost)
		assert.Positive(t, blockedBursts)
	}
}

func TestAReactorGivesWayToAGoroutineThatAwaitsAnAnswer(t *testing.T) {
	var p idlePolicy
	var traffic Traffic
	for range 2 * steadyPasses {
		traffic.MessagesOut++
		p.noteSenderPost(&traffic)
		require.True(t, p.othersNeedThread(p.notePass(&traffic, false)), "before the answer")
		traffic.MessagesIn++
		require.True(t, p.othersNeedThread(p.notePass(&traffic, false)), "after it")
	}
	traffic.MessagesIn++
	assert.False(t, p.othersNeedThread(p.notePass(&traffic, false)), "a subscriber that never sends may spin")
}

// spins counts how many of n messages are spun for, if a spin that begins ends after took.
func spins(s *boundedWait, n int, took time.Duration) (count int) {
	for range n {
		if s.allows(s.messages + 1) {
			count++
			s.begin(0)
			s.failIfExpired(took)
			s.succeed()
		}
	}
	return count
}

func TestSpinningBacksOffWhileItFailsAndComesBack(t *testing.T) {
	s := &boundedWait{limit: 100 * time.Microsecond}
	assert.Equal(t, 1000, spins(s, 1000, s.limit/2))
	assert.Less(t, spins(s, 10_000, s.limit), 50)
	assert.Less(t, spins(s, 10_000, time.Second), 5, "a spin that lost the CPU counts for more")
	spins(s, maxPenalty*maxWasted, s.limit/2)
	assert.Equal(t, 1000, spins(s, 1000, s.limit/2))
}

func TestASpinOffersItsCPUAtOnceOnlyWhileOffersAreTaken(t *testing.T) {
	var offers cpuOffers
	const began = time.Second
	assert.False(t, offers.shouldOffer(began, began+offerEvery-1))
	now := began + offerEvery
	require.True(t, offers.shouldOffer(began, now))

	offers.noteOffer(now, now+takenOffer-1)
	now += takenOffer
	assert.False(t, offers.shouldOffer(began, now))

	offers.noteOffer(now, now+takenOffer)
	now += takenOffer
	assert.True(t, offers.shouldOffer(now, now), "even a new spin offers at once")
}

func TestAWorkerKeepsItsThreadForAStreamUntilItsCompletion(t *testing.T) {
	p := idlePolicy{othersSent: true}
	const handedOff = false
	require.True(t, p.othersNeedThread(handedOff))
	p.noteStream(streamed)
	p.noteStream(foundNothing)
	assert.False(t, p.othersNeedThread(handedOff))
	p.noteStream(completed)
	assert.True(t, p.othersNeedThread(handedOff))
}
