package mcast_test

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
)

func joinMany(t testing.TB, e *mcast.Endpoint, count int, config mcast.JoinConfig) (groups []*mcast.Group) {
	ctx := testenv.Context(t)
	for i := range count {
		g, err := e.Join(ctx, fmt.Sprintf("239.253.%d.%d", i/250, i%250+1), config)
		require.NoError(t, err)
		groups = append(groups, g)
	}
	return groups
}

func publishToEach(t testing.TB, groups []*mcast.Group) {
	ctx := testenv.Context(t)
	for _, g := range groups {
		if err := g.PublishContext(ctx, nil); err != nil {
			t.Fatal(err)
		}
	}
	require.NoError(t, groups[0].Endpoint().Flush(ctx))
}

func TestAGroupKeepsItsAddressHandleUntilItIsLeft(t *testing.T) {
	// The guest has no time for more groups than the default of MaxHandles.
	count, maxHandles := testenv.Scale(1500, 24), testenv.Scale(1024, 16)
	e := rig.OpenMulticast(t, rig.NewTidyLoop(t, loop.Config{}), mcast.Config{MaxHandles: maxHandles, RecvDepth: 8}, mcast.Handler{})
	groups := joinMany(t, e, count, mcast.JoinConfig{SendOnly: true})
	for range 3 {
		publishToEach(t, groups)
	}
	assert.EqualValues(t, count, e.Stats().HandlesMade)
	for _, g := range groups {
		g.Leave()
	}
	testenv.Eventually(t, func() bool { return e.Stats().Handles <= maxHandles })
}

// BenchmarkManyGroups shows what a join, a datagram and a leave cost as an endpoint's groups grow in number.
func BenchmarkManyGroups(b *testing.B) {
	for _, count := range []int{150, 1500, 15_000} {
		open := func(b *testing.B) *mcast.Endpoint {
			return rig.OpenMulticast(b, rig.NewTidyLoop(b, loop.Config{}), mcast.Config{}, mcast.Handler{})
		}
		perGroup := func(b *testing.B) {
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*count), "ns/group")
		}
		b.Run("publish/"+strconv.Itoa(count), func(b *testing.B) {
			groups := joinMany(b, open(b), count, mcast.JoinConfig{SendOnly: true})
			publishToEach(b, groups)
			for b.Loop() {
				publishToEach(b, groups)
			}
			perGroup(b)
		})
		for name, config := range map[string]mcast.JoinConfig{"join to send/": {SendOnly: true}, "join/": {}} {
			b.Run(name+strconv.Itoa(count), func(b *testing.B) {
				e := open(b)
				for b.Loop() {
					for _, g := range joinMany(b, e, count, config) {
						g.Leave()
					}
				}
				perGroup(b)
			})
		}
	}
}
