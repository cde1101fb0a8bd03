package qpactor_test

import (
	"bytes"
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// eachLoop runs test on a loop of each dispatch.
func eachLoop(t *testing.T, test func(t *testing.T, l *loop.Loop)) {
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) { test(t, rig.NewLoop(t, config)) })
}

// recordAnd returns a handler that records each message, and then calls act if it has that number.
func recordAnd(got *rig.Recorder, number int, act func(*qpactor.Conn)) qpactor.Handler {
	handler := got.Handler()
	record := handler.OnMessage
	handler.OnMessage = func(c *qpactor.Conn, m qpactor.Message) {
		record(c, m)
		if numberOf(m.Data) == number {
			act(c)
		}
	}
	return handler
}

func requireMessages(t *testing.T, got *rig.Recorder, want [][]byte) {
	t.Helper()
	for i, message := range want {
		require.Equal(t, message, testenv.Receive(t, got.Messages), "message %d", i)
	}
}

func TestPauseInsideAPackStopsTheVeryNextMessage(t *testing.T) {
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		got, messages := rig.NewRecorder(), numberedUpTo(9, 20)
		peer, c := connectScripted(t, l, packingHello(), qpactor.Config{}, recordAnd(got, 2, (*qpactor.Conn).Pause))
		peer.send(packOf(messages[:5]...))
		peer.send(packOf(messages[5]))
		peer.send(packOf(messages[6:]...))
		requireMessages(t, got, messages[:3])
		assert.Zero(t, peer.creditsReturned(), "the pack keeps its credit")
		stats := c.Stats()
		assert.Equal(t, 6, stats.Undelivered)
		assert.EqualValues(t, 9, stats.MessagesReceived)
		assert.EqualValues(t, 9*20, stats.BytesReceived)
		assert.Empty(t, got.Messages)

		c.Resume()
		requireMessages(t, got, messages[3:])
		credits := 0
		testenv.Eventually(t, func() bool {
			credits += peer.creditsReturned()
			return credits >= 3
		})
		assert.Equal(t, 3, credits+peer.creditsReturned(), "one credit for each frame")
		assert.Zero(t, c.Stats().Undelivered)
		testenv.Eventually(t, func() bool { return l.Stats().MessagesReceived == 9 && l.Stats().BytesReceived == 9*20 })
	})
}

func TestAnyMessageOfAPackCanBeRetained(t *testing.T) {
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		// A lone message of the first one's size would take its receive buffer with it.
		messages := [][]byte{testenv.Pattern(1, 3000), {}, testenv.Pattern(2, 3000), testenv.Pattern(3, 1)}
		const rounds = 20
		kept := make(chan qpactor.Buffer, rounds*len(messages))
		var earlier qpactor.Message
		peer, _ := connectScripted(t, l, packingHello(), qpactor.Config{RecvSize: 8 << 10}, qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if earlier.Data != nil {
				assert.Panics(t, func() { earlier.Retain() })
			}
			earlier = m
			assert.Len(t, m.Data, cap(m.Data), "appending must not reach the next message")
			released := m.Retain()
			assert.True(t, released.Release())
			// The func interrupts the pack, so that the next message has to be found again.
			assert.NoError(t, c.Do(func() {}))
			kept <- m.Retain()
		}})
		for round := range rounds {
			peer.send(packOf(messages...))
			testenv.Eventually(t, func() bool { return len(kept) == (round+1)*len(messages) })
		}
		for _, want := range slices.Repeat(messages, rounds) {
			b := <-kept
			assert.True(t, bytes.Equal(want, b.Bytes()))
			assert.True(t, b.Release())
		}
	})
}

func TestAPanicOrAnAbortInsideAPackDropsTheRest(t *testing.T) {
	skipPackRulesInGuest(t)
	for name, end := range map[string]func(*qpactor.Conn){
		"a planned panic": func(*qpactor.Conn) { panic("a planned panic") },
		"a planned abort": func(c *qpactor.Conn) { c.Abort(errors.New("a planned abort")) },
	} {
		t.Run(name, func(t *testing.T) {
			eachLoop(t, func(t *testing.T, l *loop.Loop) {
				messages := numberedUpTo(4, 8)
				for last := range messages {
					got := rig.NewRecorder()
					peer, c := connectScripted(t, l, packingHello(), qpactor.Config{}, recordAnd(got, last, end))
					c.Pause()
					peer.send(packOf(messages...))
					peer.send(packOf(messages...))
					testenv.Eventually(t, func() bool { return c.Stats().Undelivered == 2*len(messages) })
					c.Resume()
					require.ErrorContains(t, testenv.Receive(t, got.Closed), name)
					assert.Len(t, got.Messages, last+1)
					assert.Zero(t, c.Stats().Undelivered)
				}
			})
		})
	}
}

func TestACloseInsideAPackStillDeliversTheRest(t *testing.T) {
	skipPackRulesInGuest(t)
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		got, messages := rig.NewRecorder(), numberedUpTo(5, 8)
		peer, _ := connectScripted(t, l, packingHello(), qpactor.Config{}, recordAnd(got, 1, func(c *qpactor.Conn) {
			c.Pause()
			assert.NoError(t, c.Close())
		}))
		peer.send(packOf(messages...))
		requireMessages(t, got, messages)
	})
}

func TestAPackThatHasArrivedIsDeliveredAfterItsPeerHasGone(t *testing.T) {
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		got, messages := rig.NewRecorder(), numberedUpTo(5, 8)
		peer, c := connectScripted(t, l, packingHello(), qpactor.Config{}, recordAnd(got, 1, (*qpactor.Conn).Pause))
		peer.send(packOf(messages...))
		requireMessages(t, got, messages[:2])
		peer.raw.Abort(nil)
		testenv.Eventually(t, func() bool { return c.Send(nil) != nil })
		assert.Empty(t, got.Closed)
		c.Resume()
		require.Error(t, testenv.Receive(t, got.Closed))
		require.Len(t, got.Messages, 3)
		requireMessages(t, got, messages[2:])
	})
}

func TestAFuncThatComesDueInsideAPackGoesBeforeTheNextMessage(t *testing.T) {
	skipPackRulesInGuest(t)
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		got, messages, task := rig.NewRecorder(), numberedUpTo(4, 8), []byte("task")
		peer, _ := connectScripted(t, l, packingHello(), qpactor.Config{}, recordAnd(got, 1, func(c *qpactor.Conn) {
			assert.NoError(t, c.Do(func() { got.Messages <- task }))
		}))
		peer.send(packOf(messages...))
		requireMessages(t, got, slices.Insert(messages, 2, task))
	})
}

func TestRepliesHoldBackTheRestOfAPack(t *testing.T) {
	skipPackRulesInGuest(t)
	const count, size, highWater = 100, 500, 4 << 10
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		replies := numberedUpTo(count, size)
		peer, c := connectScripted(t, l, packingHello(), qpactor.Config{HighWater: highWater}, qpactor.Handler{
			OnMessage: func(c *qpactor.Conn, m qpactor.Message) { assert.NoError(t, c.Send(replies[numberOf(m.Data)])) },
		})
		peer.send(packOf(numberedUpTo(count, 8)...))
		testenv.Eventually(t, func() bool {
			stats := c.Stats()
			return stats.Receiving == qpactor.WaitReplies && stats.Sending == qpactor.WaitCredits
		})
		stats := c.Stats()
		assert.Less(t, stats.QueuedBytes, highWater+size+64)
		assert.Equal(t, count, stats.Undelivered+stats.Queued+int(stats.MessagesSent))
		peer.take(replies)
	})
}

func TestNothingOfABadPackIsDelivered(t *testing.T) {
	l, good := rig.NewLoop(t, loop.Config{}), packOf(numberedUpTo(3, 8)...)
	for words, frames := range map[string][][]byte{
		"do not add up":         {good[:len(good)-1]},
		"claims 257 messages":   {packOf(make([][]byte, wire.MaxPacked+1)...)},
		"Config.MaxMessageSize": {packOf(make([]byte, 100), make([]byte, 101))},
		"began inside another":  {frame(wire.Header{Kind: wire.Begin, Value: 100}, 10), good},
		"unknown kind 5":        {good},
	} {
		got, hello := rig.NewRecorder(), packingHello()
		if words == "unknown kind 5" {
			hello.Features &^= wire.Packing
		}
		peer, _ := connectScripted(t, l, hello, qpactor.Config{MaxMessageSize: 100}, got.Handler())
		for _, f := range frames {
			peer.send(f)
		}
		err := testenv.Receive(t, got.Closed)
		require.ErrorIs(t, err, qpactor.ErrProtocol)
		assert.ErrorContains(t, err, words)
		assert.Empty(t, got.Messages, words)
	}
}

func TestTheWindowBoundsThePacksThatWait(t *testing.T) {
	const window = 4
	got := rig.NewRecorder()
	peer, c := connectScripted(t, rig.NewLoop(t, loop.Config{}), packingHello(), qpactor.Config{RecvDepth: window}, got.Handler())
	c.Pause()
	for range window + 1 {
		peer.send(packOf(make([][]byte, wire.MaxPacked)...))
	}
	testenv.Eventually(t, func() bool { return c.Send(nil) != nil })
	assert.LessOrEqual(t, c.Stats().Undelivered, window*wire.MaxPacked)
	c.Resume()
	require.ErrorContains(t, testenv.Receive(t, got.Closed), "more frames than it had credits for")
}

func TestPacksThatWaitCannotDrainTheSharedQueue(t *testing.T) {
	testenv.Require(t, verbs.CapSRQ|verbs.CapWaitsForReceive)
	const packs, each = 100, 3
	l, got, messages := rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), numberedUpTo(packs*each, 30)
	peer, c := connectScripted(t, l, packingHello(), qpactor.Config{SharedRecvDepth: 32, RecvDepth: 128}, got.Handler())
	c.Pause()
	for pack := range slices.Chunk(messages, each) {
		peer.send(packOf(pack...))
	}
	testenv.Eventually(t, func() bool { return c.Stats().Undelivered == len(messages) })
	testenv.Eventually(t, func() bool { return l.Stats().ReceiveShortages > 0 })
	c.Resume()
	requireMessages(t, got, messages)
}
