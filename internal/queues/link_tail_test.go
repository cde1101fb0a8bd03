package queues

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func (b *bench) newWatchedLink(t *testing.T) *Link {
	link := b.newLink(t, 1<<10, nil).link
	t.Cleanup(link.recv.release)
	link.WatchTail()
	return link
}

func (b *bench) sendQuietly(link *Link) {
	link.SendQuietly()
	addSmall(link)
	b.d.submit()
}

// probes counts the empty WRITEs that the device has.
func (b *bench) probes() (count int) {
	for _, wr := range b.sends {
		if wr.Opcode == provider.OpWrite {
			count++
		}
	}
	return count
}

func TestALinkThatFallsQuietProbesTwiceAtMost(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		link := b.newWatchedLink(t)
		for round := range 2 {
			b.sendQuietly(link)
			b.pass(2*shortestTailPeriod + time.Millisecond)
			require.Equal(t, 2*round+1, b.probes())
			b.pass(time.Minute)
			require.Equal(t, 2*round+2, b.probes())
			require.Empty(t, b.d.tails.tails, "a quiet loop needs no timer")
		}
	})
}

func TestAnAnsweredProbeIsTheLast(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		link := b.newWatchedLink(t)
		b.sendQuietly(link)
		b.pass(2*shortestTailPeriod + time.Millisecond)
		b.finishSend(verbs.StatusSuccess)
		b.finishSend(verbs.StatusSuccess)
		b.pass(time.Minute)
		assert.Empty(t, b.sends)
	})
}

func TestALinkThatKeepsSendingOrHasStoppedDoesNotProbe(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		link := b.newWatchedLink(t)
		for range 100 {
			b.sendQuietly(link)
			b.pass(shortestTailPeriod - time.Millisecond)
		}
		link.Stop()
		b.pass(time.Minute)
		assert.Zero(t, b.probes())
	})
}

func TestProbesAreBoundedHoweverManyLinksFallQuiet(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		const links = 4000
		for range links {
			b.sendQuietly(b.newWatchedLink(t))
		}
		b.pass(links * tailPeriodPerLink)
		require.Zero(t, b.probes())
		b.pass(links * tailPeriodPerLink)
		require.Positive(t, b.probes())
		b.pass(time.Minute)
		assert.Equal(t, maxTailProbes*probesPerPeriod, b.probes())
	})
}

func TestNoProbeFollowsAReadUntilThatIsAnswered(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		link := b.newWatchedLink(t)
		link.Track(link.AddSend(provider.OpRead), Resources{})
		b.sendQuietly(link)
		b.pass(time.Second)
		require.Zero(t, b.probes())
		b.finishSend(verbs.StatusSuccess)
		b.pass(time.Minute)
		assert.Equal(t, maxTailProbes, b.probes())
	})
}

func TestLoneSendsAskForCompletionsInsteadOfProbes(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		link := b.newWatchedLink(t)
		link.SendQuietly()
		signals := func() bool { return b.sends[len(b.sends)-1].Flags&provider.SendSignaled != 0 }
		for range 3 {
			for range signalledAfterRest {
				b.sendQuietly(link)
				require.True(t, signals())
				b.finishSend(verbs.StatusSuccess)
			}
			b.pass(time.Second)
			require.Zero(t, b.probes())
		}
		for range signalledAfterRest + 1 {
			b.sendQuietly(link)
		}
		assert.False(t, signals(), "steady traffic needs no completions")
	})
}

func TestNoEmptyWriteFollowsAnUnansweredReadForAFlush(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		link := b.newLink(t, 32, nil).link
		defer link.recv.release()
		link.SendQuietly()
		link.Track(link.AddSend(provider.OpRead), Resources{})
		b.d.submit()
		for range 2 {
			addSmall(link)
			b.d.submit()
		}
		flushed := &result{}
		link.AfterSends(Resources{Work: flushed})
		b.d.submit()
		require.Zero(t, b.probes())
		for range 3 {
			b.finishSend(verbs.StatusSuccess)
		}
		require.Equal(t, result{times: 1}, *flushed)

		addSmall(link)
		b.d.submit()
		assert.Zero(t, b.sends[len(b.sends)-1].Flags&provider.SendSignaled, "sends are quiet again")
	})
}
