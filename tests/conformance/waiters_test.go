package conformance

import (
	"context"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// crowdSize is above the 500 nested epoll sets that Linux lets watch one descriptor.
const crowdSize = 600

// parkedWaiters counts the goroutines that are asleep in a Wait.
func parkedWaiters() (count int) {
	stacks := make([]byte, 4<<20)
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		if strings.Contains(stack, "fdwait.") && (strings.Contains(stack, "[select") || strings.Contains(stack, "[IO wait")) {
			count++
		}
	}
	return count
}

// crowd starts the waiters, and returns their results once all are parked.
func crowd(ctx context.Context, t *testing.T, wait func(context.Context) error) <-chan error {
	results, before := make(chan error, crowdSize), parkedWaiters()
	for range crowdSize {
		go func() { results <- wait(ctx) }()
	}
	require.Eventually(t, func() bool { return len(results)+parkedWaiters() >= before+crowdSize }, testenv.Timeout(), 20*time.Millisecond)
	return results
}

func TestHundredsOfWaitersOnACMChannelAreAllServed(t *testing.T) {
	e := newEnd(t)
	results := crowd(testenv.Context(t), t, func(ctx context.Context) error { return errOf(e.events.Wait(ctx)) })
	for range crowdSize {
		require.NoError(t, e.newID(cmevents.SpaceTCP).ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(testenv.Host(), 7471), 0))
	}
	for range crowdSize {
		require.NoError(t, <-results)
	}
}

func TestHundredsOfWaitersOnACompletionChannelAreAllServed(t *testing.T) {
	client, server := connected(t)
	results := crowd(testenv.Context(t), t, func(ctx context.Context) error { return errOf(server.channel.Wait(ctx)) })
	for range crowdSize {
		server.postRecv(1, server.span(0, 8))
		require.NoError(t, server.cq.Arm())
		client.post(verbs.SendWR{SGEs: client.span(0, 8)})
		require.NoError(t, <-results)
		require.NoError(t, server.spin())
		require.NoError(t, client.spin())
	}
}

func TestWaitersEndWithTheirOwnContextOrWithTheChannel(t *testing.T) {
	e := newEnd(t)
	wait := func(ctx context.Context) error { return errOf(e.events.Wait(ctx)) }
	ctx, cancel := context.WithCancel(t.Context())
	cancelled, staying := crowd(ctx, t, wait), crowd(testenv.Context(t), t, wait)
	cancel()
	for range crowdSize {
		require.ErrorIs(t, <-cancelled, context.Canceled)
	}
	require.Empty(t, staying)
	require.NoError(t, e.events.Close())
	for range crowdSize {
		require.ErrorIs(t, <-staying, net.ErrClosed)
	}
}
