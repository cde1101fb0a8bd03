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
		link := b.newLink(t, uint32(depth), nil).link
		link.SendQuietly()
		defer link.recv.release()
		start := rapid.SampledFrom([]uint32{0, 1 << indexBits, 1 << 31}).Draw(t, "wrap") - rapid.Uint32Range(0, 20).Draw(t, "before")
		link.sent, link.freed, link.confirmed, link.answered = start, start, start, start
		// Each result is due once the device has finished so many requests.
		due, finished, reported := map[*result]uint32{}, start, start
		await := func() *result {
			r := &result{}
			due[r] = link.sent
			return r
		}
		finish := func(t *rapid.T) {
			if len(b.sends) == 0 {
				t.Skip()
			}
			finished++
			if b.sends[0].Flags&provider.SendSignaled != 0 {
				reported = finished
			}
			b.finishSend(verbs.StatusSuccess)
		}
		t.Repeat(map[string]func(*rapid.T){
			"send": func(t *rapid.T) {
				for n := rapid.IntRange(1, 4).Draw(t, "run"); n > 0 && link.HasRoom(); n-- {
					if op := rapid.SampledFrom([]provider.Opcode{provider.OpSend, provider.OpSend, provider.OpWrite, provider.OpRead}).Draw(t, "op"); op == provider.OpSend {
						addSmall(link)
					} else {
						link.Track(link.AddSend(op), Resources{Work: await()})
					}
				}
				if rapid.Bool().Draw(t, "signal") {
					link.SignalLast()
				}
				b.d.submit()
			},
			"flush": func(t *rapid.T) {
				if link.Idle() {
					t.Skip()
				}
				link.AfterSends(Resources{Work: await()})
				b.d.submit()
			},
			"finish": finish,
			"": func(t *rapid.T) {
				require.LessOrEqual(t, int(link.sent-reported), depth, "only a completion frees the device's slots")
				require.Equal(t, depth-int(link.sent-reported), link.Slots())
				require.True(t, link.Confirmed(reported))
				require.False(t, reported != link.sent && link.Confirmed(reported+1))
				for r, after := range due {
					require.False(t, r.times > 0 && int32(finished-after) < 0, "a result came early")
				}
			},
		})
		for len(b.sends) > 0 {
			finish(t)
		}
		require.True(t, link.HasRoom() && link.allAnswered())
		require.Zero(t, link.InFlight())
		for r := range due {
			require.Equal(t, result{times: 1}, *r)
		}
	})
}

func TestALaterCompletionDoesNotFinishARead(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		link, read := b.newLink(t, 8, nil).link, &result{}
		link.Track(link.AddSend(provider.OpRead), Resources{Work: read})
		addSmall(link)
		link.SignalLast()
		b.d.submit()
		b.sends[0], b.sends[1] = b.sends[1], b.sends[0]
		b.finishSend(verbs.StatusSuccess)
		require.Zero(t, read.times)
		assert.Equal(t, 6, link.Slots())
		b.finishSend(verbs.StatusSuccess)
		assert.Equal(t, result{times: 1}, *read)
		assert.True(t, link.Idle())
	})
}

// workFunc is Work that runs when it is finished.
type workFunc func()

func (f workFunc) Finish(error) { f() }

func TestWhoeverHearsOfAResultNoLongerSeesItInFlight(t *testing.T) {
	for name, finish := range map[string]func(*bench, *Link){
		"completed": func(b *bench, _ *Link) { b.finishSend(verbs.StatusSuccess) },
		"reclaimed": func(_ *bench, link *Link) { link.Reclaim(errors.New("ended")) },
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, b *bench) {
				link := b.newLink(t, 8, nil).link
				var seen []int
				look := Resources{Work: workFunc(func() { seen = append(seen, link.InFlight()) })}
				link.Track(link.AddSend(provider.OpRead), look)
				link.AfterSends(look)
				link.SignalLast()
				b.d.submit()
				require.Equal(t, 1, link.InFlight())
				finish(b, link)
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

		o.link.Reclaim(ended)
		assert.Equal(t, result{times: 1}, *results[0])
		assert.ErrorContains(t, results[1].err, "remote access")
		assert.Equal(t, result{1, ended}, *results[2])
	})
}

func TestAQuietSendAsksForNoCompletionUntilOneIsAwaited(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		link := b.newLink(t, 32, nil).link
		link.SendQuietly()
		addSmall(link)
		b.d.submit()
		assert.Zero(t, b.sends[0].Flags&provider.SendSignaled)
		link.AfterSends(Resources{Work: &result{}})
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
				b.d.Info.Capabilities &^= provider.CapWaitsForReceive
				o := b.newLink(t, 8, nil)
				link := o.link
				b.take(o)()
				link.cq.timesEmptied++
				o.repost()
				if c.polledBetween {
					link.cq.timesEmptied++
				}
				for range 3 {
					b.take(o)()
				}
				if c.answered {
					addSmall(link)
					link.SignalLast()
					b.d.submit()
					b.finishSend(verbs.StatusSuccess)
				}
				time.Sleep(c.lived)
				link.overrun.noteFlush()
				assert.Equal(t, c.want, link.NoReceiveWasLeft())
			})
		})
	}
}

func TestAMessageInALinksFirstPollIsNotTakenForAnOverrun(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		b.d.Info.Capabilities &^= provider.CapWaitsForReceive
		o := b.newLink(t, 8, nil)
		b.take(o)()
		assert.False(t, o.link.NoReceiveWasLeft())
		for range 3 {
			b.take(o)()
		}
		assert.True(t, o.link.NoReceiveWasLeft())
	})
}

func TestAnOverrunIsSeenInTheMiddleOfARepost(t *testing.T) {
	inBubble(t, func(t *testing.T, b *bench) {
		b.d.Info.Capabilities &^= provider.CapWaitsForReceive
		o := b.newLink(t, 8, nil)
		for range 2 {
			b.take(o)()
		}
		o.link.cq.timesEmptied++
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
			link := b.newLink(t, 32, nil).link
			link.SendQuietly()
			addSmall(link)
			addSmall(link)
			b.d.submit()
			link.Drain(nil, nil)
			b.d.submit()
			for _, status := range []verbs.Status{verbs.StatusSuccess, second, verbs.StatusFlushed} {
				require.False(t, link.allAnswered())
				b.finishSend(status)
			}
			assert.True(t, link.Succeeded(1))
			assert.Equal(t, second == verbs.StatusSuccess, link.Succeeded(2))
		})
	}
}
