package flow_test

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
)

const (
	highWater      = 1000
	replyAllowance = 5000
)

var errClosed = errors.New("closed")

func send(cost int) flow.Claim { return flow.Claim{Size: uint32(cost - flow.EntryOverhead)} }

func reply(cost int) flow.Claim {
	claim := send(cost)
	claim.IsReply = true
	return claim
}

// roomWith returns a Room that holds claims which earlier callbacks have made.
func roomWith(claims ...flow.Claim) *flow.Room {
	room := flow.NewRoom(flow.Config{HighWater: highWater, ReplyAllowance: replyAllowance, HasOnWritable: true})
	for _, claim := range claims {
		room.Charge(claim)
	}
	room.BeginDelivery()
	return &room
}

// wait puts a sender in line, who adds its name to woken when its turn comes.
func wait(room *flow.Room, claim flow.Claim, name string, woken *[]string) *flow.Waiter {
	w := &flow.Waiter{Wake: func() { *woken = append(*woken, name) }}
	room.Wait(w, claim)
	return w
}

func TestWhatFits(t *testing.T) {
	for name, test := range map[string]struct {
		queued  flow.Claim
		claim   flow.Claim
		mayWait bool
		want    flow.Verdict
	}{
		"any size below the mark":               {send(highWater - 1), send(1 << 20), false, flow.Taken},
		"nothing at the mark":                   {send(highWater), send(64), false, flow.Full},
		"a sender who is willing waits":         {send(highWater), send(64), true, flow.MustWait},
		"replies count against other sends":     {reply(highWater), send(64), false, flow.Full},
		"other sends never stop a reply":        {send(100 * highWater), reply(1 << 20), false, flow.Taken},
		"any reply below the cap of replies":    {reply(4*highWater - 1), reply(1 << 20), false, flow.Taken},
		"at the cap, a reply in its allowance":  {reply(4 * highWater), reply(replyAllowance), false, flow.Taken},
		"at the cap, none beyond its allowance": {reply(4 * highWater), reply(2 * replyAllowance), false, flow.Full},
	} {
		t.Run(name, func(t *testing.T) {
			room := roomWith(test.queued)
			assert.Equal(t, test.want, room.Take(test.claim, test.mayWait))
			want := test.queued.Cost()
			if test.want == flow.Taken {
				want += test.claim.Cost()
			}
			assert.Equal(t, want, room.Queued())
		})
	}
}

func TestEachCallbackHasItsOwnAllowanceEvenForEmptyReplies(t *testing.T) {
	room := roomWith(reply(4 * highWater))
	for range 2 {
		taken := 0
		for room.Take(flow.Claim{IsReply: true}, false) == flow.Taken {
			taken++
		}
		assert.Equal(t, replyAllowance/flow.EntryOverhead+1, taken)
		room.BeginDelivery()
	}
}

func TestOnlyRepliesHoldBackTheHandler(t *testing.T) {
	assert.False(t, roomWith(send(10*highWater), reply(highWater-1)).RepliesAreFull())
	assert.True(t, roomWith(reply(highWater)).RepliesAreFull())
}

func TestAPackCostsWhatItsMessagesDo(t *testing.T) {
	pack := flow.Claim{Size: 10 + 20 + 30 + 2*wire.LengthSize, Packed: 2}
	assert.Equal(t, 3, pack.Messages())
	assert.Equal(t, 60, pack.Bytes())
	assert.Equal(t, 60+3*flow.EntryOverhead, pack.Cost())
}

func TestOnWritableComesOnceAtHalfTheMark(t *testing.T) {
	room := roomWith(send(highWater/2), send(100), send(highWater))
	require.Equal(t, flow.Full, room.Take(send(64), false))
	room.Refund(send(highWater))
	room.Offer(true)
	assert.False(t, room.WritableIsDue(), "the queue is still above half")

	room.Refund(send(100))
	room.Offer(false)
	assert.False(t, room.WritableIsDue(), "the actor has too many tasks")
	room.Offer(true)
	assert.True(t, room.TakeWritable())
	room.Offer(true)
	assert.False(t, room.TakeWritable())
}

func TestWaitersAreServedInTurnAndNobodyPassesThem(t *testing.T) {
	room := roomWith(send(highWater))
	var woken []string
	first := wait(room, send(600), "first", &woken)
	gone := wait(room, send(600), "gone", &woken)
	wait(room, send(600), "second", &woken)
	wait(room, send(600), "third", &woken)
	assert.Equal(t, flow.Full, room.EndWait(gone))

	room.Refund(send(highWater))
	assert.Equal(t, flow.MustWait, room.Take(send(64), true))
	room.Offer(false)
	assert.Equal(t, []string{"first", "second"}, woken)
	assert.Equal(t, flow.Taken, room.EndWait(first))
	assert.Equal(t, 1200, room.Queued())
	assert.True(t, room.IsAwaited())
}

func TestWaitersCannotStarveASenderWhoDoesNotWait(t *testing.T) {
	room := roomWith(send(highWater))
	var woken []string
	wait(room, send(highWater), "waiter", &woken)
	require.Equal(t, flow.Full, room.Take(send(64), false))
	room.Refund(send(highWater))
	room.Offer(true)
	require.True(t, room.TakeWritable())
	assert.Equal(t, flow.Taken, room.Take(send(64), false))
	assert.Equal(t, flow.Full, room.Take(send(64), false))
}

func TestARefusalEndsEveryWayToSend(t *testing.T) {
	room := roomWith(send(highWater))
	room.AllowBypass(100)
	require.True(t, room.MayBypass(100))
	require.False(t, room.MayBypass(101))
	var woken []string
	waiters := []*flow.Waiter{wait(room, send(highWater), "a", &woken), wait(room, send(highWater), "b", &woken)}
	room.Block()

	room.Refuse(errClosed)
	assert.Equal(t, []string{"a", "b"}, woken)
	for _, w := range waiters {
		assert.Equal(t, flow.Refused, room.EndWait(w))
	}
	assert.Equal(t, highWater, room.Queued(), "the waiters' claims are given back")
	assert.Equal(t, flow.Refused, room.Take(reply(64), true))
	assert.Equal(t, errClosed, room.Refusal())
	room.AllowBypass(100)
	assert.False(t, room.MayBypass(0))
	assert.False(t, room.IsAwaited())
}

func TestNoRoomAndNoWaiterIsLostInAnyOrderOfEvents(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 200 {
		room := roomWith()
		var queue []flow.Claim
		var waiting []*flow.Waiter
		postFirst := func() {
			room.Refund(queue[0])
			queue = queue[1:]
			room.Offer(true)
		}
		for range 100 {
			roll := random.IntN(10)
			switch {
			case roll < 6:
				claim := send(64 + random.IntN(highWater))
				switch room.Take(claim, roll%2 == 0) {
				case flow.Taken:
					queue = append(queue, claim)
				case flow.MustWait:
					w := new(flow.Waiter)
					w.Wake = func() {
						require.Same(t, waiting[0], w)
						waiting = waiting[1:]
						queue = append(queue, claim)
					}
					waiting = append(waiting, w)
					room.Wait(w, claim)
				default:
				}
			case roll == 6 && len(waiting) > 0:
				i := random.IntN(len(waiting))
				require.Equal(t, flow.Full, room.EndWait(waiting[i]))
				waiting = slices.Delete(waiting, i, i+1)
			case len(queue) > 0:
				postFirst()
			}
		}
		for len(queue) > 0 {
			postFirst()
		}
		require.Empty(t, waiting)
		require.Zero(t, room.Queued())
		require.False(t, room.IsAwaited())
	}
}
