package queues

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// echoingCQ has a full poll's worth of completions whenever the device has been given a send.
type echoingCQ struct {
	provider.CQ
	bench *bench
}

func (q echoingCQ) Poll(into []provider.Completion) (int, error) {
	if len(q.bench.sends) == 0 {
		return 0, nil
	}
	q.bench.sends = nil
	for i := range into {
		// No link has this id.
		into[i] = provider.Completion{ID: ^uint64(0) &^ queueMask}
	}
	return len(into), nil
}

func TestAPollFindsNothingOnlyAfterEverythingHasBeenPosted(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		link, s := b.newLink(t, 32, nil).link, b.d.set
		link.cq.raw = echoingCQ{bench: b}
		link.cq.activate()
		for range 2 * pollsPerPost {
			addSmall(link)
			require.Equal(t, pollBatch, s.Poll())
			s.Route()
		}
		assert.Zero(t, s.Poll())
	})
}
