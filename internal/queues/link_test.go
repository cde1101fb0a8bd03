package queues

import (
	"errors"
	"flag"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// result is Work that keeps what it is told.
type result struct {
	times int
	err   error
}

func (r *result) Finish(err error) { r.times, r.err = r.times+1, err }

// finishSend has the device finish its oldest request, which gives a completion if it asked for one or failed.
func (b *bench) finishSend(status verbs.Status) {
	wr := b.sends[0]
	b.sends = b.sends[1:]
	if wr.Flags&provider.SendSignaled != 0 || status != verbs.StatusSuccess {
		b.d.set.complete(&verbs.Completion{ID: wr.ID, Status: status})
	}
}

func TestSendAccountsHoldAcrossTheWrapOfEveryCounter(t *testing.T) {
	if seed := flag.Lookup("rapid.seed").Value; seed.String() == "0" {
		require.NoError(t, seed.Set("1"))
	}
	rapid.Check(t, func(t *rapid.T) {
		b := newBench()
		defer b.d.Receives.Close()
		depth := rapid.IntRange(1, 16).Draw(t, "depth")
		k := b.newLink(t, uint32(depth), nil).link
		k.SendQuietly()
		defer k.recv.release()
		start := rapid.SampledFrom([]uint32{0, 1 << indexBits, 1 << 31}).Draw(t, "wrap") - rapid.Uint32Range(0, 20).Draw(t, "before")
		k.sent, k.freed, k.confirmed, k.answered = start, start, start, start
		// Each result is due once the device has finished so many requests.
		due, finished, reported := map[*result]uint32{}, start, start
		await := func() *result {
			r := &result{}
			due[r] = k.sent
			return r
		}
		finish := func(t *rapid.T) {
			if len(b.sends) == 0 {
				t.Skip()
			}
			if finished++; b.sends[0].Flags&provider.SendSignaled != 0 {
				reported = finished
			}
			b.finishSend(verbs.StatusSuccess)
		}
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				for n := rapid.IntRange(1, 4).Draw(t, "run"); n > 0 && k.Room(); n-- {
					if op := rapid.SampledFrom([]provider.Opcode{provider.OpSend, provider.OpSend, provider.OpWrite, provider.OpRead}).Draw(t, "op"); op == provider.OpSend {
						addSmall(k)
					} else {
						k.Track(k.AddSend(op), Resources{Work: await()})
					}
				}
				if rapid.Bool().Draw(t, "signal") {
					k.SignalLast()
				}
				b.d.submit()
			},
			"flush": func(t *rapid.T) {
				if k.Idle() {
					t.Skip()
				}
				k.AfterSends(Resources{Work: await()})
				b.d.submit()
			},
			"finish": finish,
			"": func(t *rapid.T) {
				require.LessOrEqual(t, int(k.sent-reported), depth, "only a completion frees the device's slots")
				require.Equal(t, depth-int(k.sent-reported), k.Slots())
				require.True(t, k.Confirmed(reported))
				require.False(t, reported != k.sent && k.Confirmed(reported+1))
				for r, after := range due {
					require.False(t, r.times > 0 && int32(finished-after) < 0, "a result came early")
				}
			},
		})
		for len(b.sends) > 0 {
			finish(t)
		}
		require.True(t, k.Room() && k.allAnswered())
		require.Zero(t, k.InFlight())
		for r := range due {
			require.Equal(t, result{times: 1}, *r)
		}
	})
}

func TestALaterCompletionDoesNotFinishARead(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		k, read := b.newLink(t, 8, nil).link, &result{}
		k.Track(k.AddSend(provider.OpRead), Resources{Work: read})
		addSmall(k)
		k.SignalLast()
		b.d.submit()
		b.sends[0], b.sends[1] = b.sends[1], b.sends[0]
		b.finishSend(verbs.StatusSuccess)
		require.Zero(t, read.times)
		assert.Equal(t, 6, k.Slots())
		b.finishSend(verbs.StatusSuccess)
		assert.Equal(t, result{times: 1}, *read)
		assert.True(t, k.Idle())
	})
}

// workFunc is Work that runs when it is finished.
type workFunc func()

func (f workFunc) Finish(error) { f() }

func TestWhoeverHearsOfAResultNoLongerSeesItInFlight(t *testing.T) {
	for name, finish := range map[string]func(*bench, *Link){
		"completed": func(b *bench, _ *Link) { b.finishSend(verbs.StatusSuccess) },
		"reclaimed": func(_ *bench, k *Link) { k.Reclaim(errors.New("ended"), false) },
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, b *bench) {
				k := b.newLink(t, 8, nil).link
				var seen []int
				look := Resources{Work: workFunc(func() { seen = append(seen, k.InFlight()) })}
				k.Track(k.AddSend(provider.OpRead), look)
				k.AfterSends(look)
				k.SignalLast()
				b.d.submit()
				require.Equal(t, 1, k.InFlight())
				finish(b, k)
				assert.Equal(t, []int{0, 0}, seen)
			})
		})
	}
}

func TestFailedWorkGetsItsOwnCauseAndFlushedWorkTheLinks(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		o, results, ended := b.newLink(t, 8, nil), []*result{{}, {}, {}}, errors.New("ended")
		for _, r := range results {
			o.link.Track(o.link.AddSend(provider.OpRead), Resources{Work: r})
		}
		o.link.SignalLast()
		b.d.submit()
		first := b.sends[0]
		for _, status := range []verbs.Status{verbs.StatusSuccess, verbs.StatusRemoteAccess, verbs.StatusFlushed} {
			b.finishSend(status)
		}
		b.d.set.complete(&verbs.Completion{ID: first.ID})
		assert.Equal(t, []int{1, 2}, []int{o.sent, o.failed}, "a completion seen before is dropped")
		require.Zero(t, results[1].times, "the device may touch its memory until the QP is destroyed")

		o.link.Reclaim(ended, false)
		assert.Equal(t, result{times: 1}, *results[0])
		assert.ErrorContains(t, results[1].err, "remote access")
		assert.Equal(t, result{1, ended}, *results[2])
	})
}

func TestAQuietSendAsksForNoCompletionUntilOneIsAwaited(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		k := b.newLink(t, 32, nil).link
		k.SendQuietly()
		addSmall(k)
		b.d.submit()
		assert.Zero(t, b.sends[0].Flags&provider.SendSignaled)
		k.AfterSends(Resources{Work: &result{}})
		b.d.submit()
		assert.Equal(t, provider.SendWR{ID: b.sends[1].ID, Opcode: provider.OpWrite, Flags: provider.SendSignaled, RemoteKey: 1}, b.sends[1])
	})
}

func TestAnOverrunIsSeenThoughReceivesWerePostedJustTooLate(t *testing.T) {
	for name, c := range map[string]struct {
		polledBetween, answered bool
		lived                   time.Duration
		want                    bool
	}{
		"the repost raced the last message": {want: true},
		"the repost came first":             {polledBetween: true},
		"a later send succeeded":            {answered: true},
		"the QP lived on":                   {lived: time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, b *bench) {
				o := b.newLink(t, 8, nil)
				k := o.link
				k.overrun = new(overrunSigns)
				b.take(o)()
				k.cq.emptied++
				o.repost()
				if c.polledBetween {
					k.cq.emptied++
				}
				for range 3 {
					b.take(o)()
				}
				if c.answered {
					addSmall(k)
					k.SignalLast()
					b.d.submit()
					b.finishSend(verbs.StatusSuccess)
				}
				time.Sleep(c.lived)
				k.overrun.sawFlush()
				assert.Equal(t, c.want, k.NoReceiveWasLeft())
			})
		})
	}
}

func TestAnOverrunIsSeenInTheMiddleOfARepost(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		o := b.newLink(t, 8, nil)
		o.link.overrun = new(overrunSigns)
		for range 2 {
			b.take(o)()
		}
		o.link.cq.emptied++
		o.repost()
		// The two older receives are taken, and the first of the two new ones.
		for range 3 {
			b.take(o)()
		}
		assert.True(t, o.link.NoReceiveWasLeft())
	})
}

func TestADrainShowsWhetherQuietSendsGotThrough(t *testing.T) {
	for _, second := range []verbs.Status{verbs.StatusSuccess, verbs.StatusFlushed} {
		inBubble(t, func(t *testing.T, b *bench) {
			k := b.newLink(t, 32, nil).link
			k.SendQuietly()
			addSmall(k)
			addSmall(k)
			b.d.submit()
			k.Drain(nil, nil)
			b.d.submit()
			for _, status := range []verbs.Status{verbs.StatusSuccess, second, verbs.StatusFlushed} {
				require.False(t, k.allAnswered())
				b.finishSend(status)
			}
			assert.True(t, k.Succeeded(1))
			assert.Equal(t, second == verbs.StatusSuccess, k.Succeeded(2))
		})
	}
}
