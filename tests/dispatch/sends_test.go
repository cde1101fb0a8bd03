package dispatch

import (
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// In these tests a callback waits until the peer has what it sent. On an inline loop nothing else can post that.

// requireLeavesAtOnce feeds trigger one message at a time, whose callback calls send and then waits for arrived.
func requireLeavesAtOnce(t *testing.T, trigger *link, on *handler, send func() error, arrived chan struct{}) {
	// The first sends may wait for buffers or an address handle, which the loop has to get.
	on.set(func([]byte) { assert.NoError(t, send()) })
	for range warmUp {
		require.NoError(t, trigger.feed([]byte("warm")))
		testenv.Receive(t, arrived)
	}
	left := make(chan bool, 1)
	on.set(func([]byte) { left <- assert.NoError(t, send()) && comes(t, arrived) })
	for round := range testenv.Scale(100, 10) {
		require.NoError(t, trigger.feed([]byte("go")))
		require.True(t, testenv.Receive(t, left), "in round %d the send was still held when its callback gave up", round)
	}
}

func eachDispatch(t *testing.T, test func(t *testing.T, config loop.Config)) {
	for _, name := range testenv.Forms("inline", "pool") {
		t.Run(name, func(t *testing.T) { test(t, loop.Config{Inline: name == "inline"}) })
	}
}

func eachPairOfLoops(t *testing.T, test func(t *testing.T, near, far *loop.Loop)) {
	eachDispatch(t, func(t *testing.T, config loop.Config) { test(t, rig.NewLoop(t, config), rig.NewLoop(t, loop.Config{})) })
}

func TestAtLightLoadAReplyLeavesBeforeItsCallbackReturns(t *testing.T) {
	eachKind(t, func(t *testing.T, k kind) {
		eachPairOfLoops(t, func(t *testing.T, near, far *loop.Loop) {
			var on handler
			onPeerData, arrived := signal()
			own := k.open(t, near, far, on.call, onPeerData)
			sizes := []int{64, 1000}
			if own.conn != nil {
				sizes = append(sizes, largeMessage)
			}
			for _, size := range sizes {
				t.Run(fmt.Sprint(size), func(t *testing.T) {
					data := make([]byte, size)
					requireLeavesAtOnce(t, own, &on, func() error { return own.send(data) }, arrived)
				})
			}
		})
	})
}

func TestAtLightLoadASendOnAnotherActorLeavesBeforeTheCallbackReturns(t *testing.T) {
	eachKind(t, func(t *testing.T, k kind) {
		eachPairOfLoops(t, func(t *testing.T, near, far *loop.Loop) {
			var on handler
			onPeerData, arrived := signal()
			other, trigger := k.open(t, near, far, ignore, onPeerData), managed.open(t, near, far, on.call, ignore)
			requireLeavesAtOnce(t, trigger, &on, func() error { return other.send([]byte("forwarded")) }, arrived)
		})
	})
}

func TestCreditsThatComeWithAMessageAreNoLoad(t *testing.T) {
	// A device may still give the two in different polls.
	for range testenv.Scale(10, 1) {
		requireLeavesBesideCredits(t)
	}
}

func requireLeavesBesideCredits(t *testing.T) {
	const window = 8
	near, far := newStoppableLoop(t, loop.Config{Inline: true}), rig.NewLoop(t, loop.Config{})
	var on handler
	onReply, replied := signal()
	onFrame, gotFrame := signal()
	own := managed.open(t, near.Loop, far, on.call, onReply)
	other := connections("", qpactor.Config{RecvDepth: window}).open(t, near.Loop, far, ignore, onFrame)
	other.peer.Pause()
	for range window {
		// These are too large to share a frame, so each takes a credit.
		require.NoError(t, other.send(make([]byte, 4096)))
	}
	require.NoError(t, other.conn.Flush(testenv.Context(t)))

	left := make(chan bool, 1)
	on.set(func(data []byte) { left <- assert.NoError(t, own.send(data)) && comes(t, replied) })
	near.withoutPolling(func() {
		other.peer.Resume()
		for range window {
			testenv.Receive(t, gotFrame)
		}
		require.NoError(t, own.feed([]byte("alone")))
		require.NoError(t, own.flushFeed(testenv.Context(t)))
	})
	require.True(t, testenv.Receive(t, left), "the reply was still held when its callback gave up")
}

func TestAtLightLoadAWriteLeavesBeforeItsCallbackReturns(t *testing.T) {
	for _, size := range []int{64, largeMessage} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			eachPairOfLoops(t, func(t *testing.T, near, far *loop.Loop) {
				var on handler
				onPeerData, arrived := signal()
				own := managed.open(t, near, far, on.call, onPeerData)
				target := rig.Expose(t, own.peer.Memory(), size, qpactor.AllowWrite).Remote()
				source := rig.ReadBuffer(t, own.conn, size)
				// The previous WRITE's result would be load if it came together with the next trigger.
				trigger := *own
				trigger.feed = func(data []byte) error {
					require.NoError(t, own.conn.Flush(testenv.Context(t)))
					return own.feed(data)
				}
				// The message cannot pass the WRITE, so it shows that the peer has both.
				requireLeavesAtOnce(t, &trigger, &on, func() error {
					assert.NoError(t, own.conn.WriteFunc(target, 0, source, func(error) {}))
					return own.send([]byte("written"))
				}, arrived)
				require.NoError(t, own.conn.Flush(testenv.Context(t)))
			})
		})
	}
}

// requireLeavesWhenAsked gives one poll several messages for each of several actors. Each callback replies, calls ask and waits for the peer.
func requireLeavesWhenAsked(t *testing.T, k kind, config loop.Config, ask func(*loop.Loop, *link)) {
	const actors, messages = 3, 4
	near, far := newStoppableLoop(t, config), rig.NewLoop(t, loop.Config{})
	var links []*link
	var heldOne atomic.Bool
	handled := make(chan struct{}, actors*messages)
	for range actors {
		var on handler
		onPeerData, arrived := signal()
		own := k.open(t, near.Loop, far, on.call, onPeerData)
		links = append(links, own)
		on.set(func(data []byte) { assert.NoError(t, own.send(data)) })
		for range warmUp {
			require.NoError(t, own.feed([]byte("warm")))
			testenv.Receive(t, arrived)
		}
		on.set(func(data []byte) {
			assert.NoError(t, own.send(data))
			ask(near.Loop, own)
			if !heldOne.Load() && !comes(t, arrived) {
				heldOne.Store(true)
			}
			handled <- struct{}{}
		})
	}
	near.feedAtOnce(t, links, messages)
	for range actors * messages {
		testenv.Receive(t, handled)
	}
	assert.False(t, heldOne.Load(), "a reply was still held when its callback gave up")
}

func TestUnderLoadAReplyLeavesOnSendNow(t *testing.T) {
	eachKind(t, func(t *testing.T, k kind) {
		eachDispatch(t, func(t *testing.T, config loop.Config) {
			requireLeavesWhenAsked(t, k, config, func(l *loop.Loop, _ *link) { l.SendNow() })
		})
	})
}

func TestUnderLoadAReplyLeavesOnPoll(t *testing.T) {
	for _, k := range []kind{managed, raw} {
		t.Run(k.name, func(t *testing.T) {
			eachDispatch(t, func(t *testing.T, config loop.Config) {
				requireLeavesWhenAsked(t, k, config, func(_ *loop.Loop, own *link) { own.conn.Poll() })
			})
		})
	}
}
