package mcast_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func eachDispatch(t *testing.T, test func(t *testing.T, l *loop.Loop)) {
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) { test(t, rig.NewTidyLoop(t, config)) })
}

type inbox chan mcast.Datagram

func newInbox() inbox { return make(inbox, 1<<10) }

func (in inbox) take(_ *mcast.Endpoint, d mcast.Datagram) {
	d.Data = bytes.Clone(d.Data)
	in <- d
}

func (in inbox) handler() mcast.Handler { return mcast.Handler{OnDatagram: in.take} }

func (in inbox) next(t testing.TB) string {
	t.Helper()
	return string(testenv.Receive(t, in).Data)
}

func TestManyEndpointsInManyGroups(t *testing.T) {
	testenv.CheckLeaks(t)
	eachDispatch(t, func(t *testing.T, l *loop.Loop) {
		events := make(chan cmevents.Event, 16)
		publisher := rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{OnCMEvent: func(_ *mcast.Endpoint, e cmevents.Event) { events <- e }})
		inboxes := map[*mcast.Endpoint]inbox{}
		for range 3 {
			in := newInbox()
			inboxes[rig.OpenMulticast(t, l, mcast.Config{}, in.handler())] = in
		}
		var outlets []*mcast.Group
		for range 8 {
			group := testenv.MulticastGroup()
			for e := range inboxes {
				rig.Join(t, e, group, mcast.JoinConfig{})
			}
			outlets = append(outlets, rig.Join(t, publisher, group, mcast.JoinConfig{SendOnly: true}))
			event := testenv.Receive(t, events)
			assert.Equal(t, cmevents.EventMulticastJoin, event.Type)
			assert.Equal(t, group, event.Group.String())
			assert.Equal(t, verbs.MulticastQP, event.UD.QPNumber)
		}
		for i, g := range outlets {
			require.NoError(t, g.PublishImmediate([]byte(g.String()), uint32(i)))
			for e, in := range inboxes {
				d := testenv.Receive(t, in)
				assert.Equal(t, g.String(), string(d.Data))
				assert.Equal(t, g.Addr(), d.Group.Addr())
				assert.Same(t, e, d.Group.Endpoint())
				assert.EqualValues(t, i, d.Immediate)
				assert.Equal(t, testenv.Host(), d.From.Addr())
				assert.Equal(t, publisher.QPNumber(), d.From.QPNumber)
			}
		}
		assert.Zero(t, publisher.Stats().DatagramsReceived, "a send-only member hears nothing")
	})
}

func TestOwnDatagrams(t *testing.T) {
	l, group := rig.NewTidyLoop(t, loop.Config{}), testenv.MulticastGroup()
	deafIn, hearingIn := newInbox(), newInbox()
	deaf := rig.Join(t, rig.OpenMulticast(t, l, mcast.Config{IgnoreOwn: true}, deafIn.handler()), group, mcast.JoinConfig{})
	hearing := rig.Join(t, rig.OpenMulticast(t, l, mcast.Config{}, hearingIn.handler()), group, mcast.JoinConfig{})
	require.NoError(t, deaf.Publish([]byte("first")))
	assert.Equal(t, "first", hearingIn.next(t))
	b, err := hearing.Endpoint().Memory().NewBuffer(6)
	require.NoError(t, err)
	copy(b.Bytes(), "second")
	require.NoError(t, hearing.PublishBuffer(b))
	assert.Equal(t, "second", hearingIn.next(t))
	assert.Equal(t, "second", deafIn.next(t))
	assert.Zero(t, deaf.Endpoint().Stats().Dropped)
}

func TestSubscriberCanReply(t *testing.T) {
	l, group, replies := rig.NewTidyLoop(t, loop.Config{}), testenv.MulticastGroup(), make(chan string, 1)
	rig.Join(t, rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{OnDatagram: func(e *mcast.Endpoint, d mcast.Datagram) {
		assert.NoError(t, e.Send(d.From, []byte("heard")))
	}}), group, mcast.JoinConfig{})
	publisher := rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{OnUnicast: func(_ *mcast.Endpoint, d qpactor.Datagram) { replies <- string(d.Data) }})
	require.NoError(t, rig.Join(t, publisher, group, mcast.JoinConfig{SendOnly: true}).Publish(nil))
	assert.Equal(t, "heard", testenv.Receive(t, replies))
}

func TestRefusals(t *testing.T) {
	e, group := rig.OpenMulticast(t, rig.NewTidyLoop(t, loop.Config{}), mcast.Config{}, mcast.Handler{}), testenv.MulticastGroup()
	_, err := e.Join(t.Context(), testenv.Host().String(), mcast.JoinConfig{})
	assert.ErrorIs(t, err, mcast.ErrNotGroup)
	assert.ErrorContains(t, err, "unicast address")
	_, err = e.Join(t.Context(), group+":80", mcast.JoinConfig{})
	assert.ErrorIs(t, err, mcast.ErrNotGroup)
	assert.ErrorIs(t, e.Leave(group), mcast.ErrNotJoined)
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = e.Join(cancelled, group, mcast.JoinConfig{})
	assert.ErrorIs(t, err, context.Canceled)

	g := rig.Join(t, e, group, mcast.JoinConfig{})
	_, err = e.Join(t.Context(), group, mcast.JoinConfig{SendOnly: true})
	assert.ErrorIs(t, err, mcast.ErrJoined)
	assert.ErrorIs(t, e.JoinFunc(group, mcast.JoinConfig{}, nil), mcast.ErrJoined)
	assert.ErrorIs(t, g.Publish(make([]byte, e.MTU()+1)), mcast.ErrTooLarge)
	g.Leave()
	assert.ErrorIs(t, g.Publish(nil), mcast.ErrNotJoined)
	again := rig.Join(t, e, group, mcast.JoinConfig{})
	g.Leave()
	assert.NoError(t, again.Publish(nil), "an old Group cannot end its successor")
	require.NoError(t, e.Close())
	assert.ErrorIs(t, again.Publish(nil), net.ErrClosed)
	_, err = e.Join(t.Context(), testenv.MulticastGroup(), mcast.JoinConfig{})
	assert.ErrorIs(t, err, net.ErrClosed)
}

func TestIPv6Group(t *testing.T) {
	in := newInbox()
	e := rig.OpenMulticast(t, rig.NewTidyLoop(t, loop.Config{}), mcast.Config{}, in.handler())
	g, err := e.Join(testenv.Context(t), fmt.Sprintf("ff15::%x", os.Getpid()&0xffff), mcast.JoinConfig{})
	if err != nil {
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "IPv4")
		g = rig.Join(t, e, testenv.MulticastGroup(), mcast.JoinConfig{})
	}
	require.NoError(t, g.Publish(nil))
	assert.Same(t, g, testenv.Receive(t, in).Group)
}

func TestDeviceWithoutMulticast(t *testing.T) {
	if testenv.Device(t).Info().Capabilities.Has(verbs.CapMulticast) {
		t.Skip("the device has multicast")
	}
	l, err := loop.New(loop.Config{})
	require.NoError(t, err)
	defer l.Close()
	_, err = mcast.Open(l, mcast.Config{}, mcast.Handler{})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "multicast")
}

func TestGroupThatIsFull(t *testing.T) {
	if !testenv.InGuest() {
		t.Skip("only a kernel device limits the QPs in a group")
	}
	l, group := rig.NewTidyLoop(t, loop.Config{}), testenv.MulticastGroup()
	var first *mcast.Group
	for range 200 {
		e := rig.OpenMulticast(t, l, mcast.Config{RecvDepth: 2}, mcast.Handler{})
		g, err := e.Join(testenv.Context(t), group, mcast.JoinConfig{})
		if first == nil {
			first = g
		}
		if err != nil {
			assert.ErrorContains(t, err, "join group "+group)
			first.Leave()
			require.Eventually(t, func() bool {
				_, err := e.Join(t.Context(), group, mcast.JoinConfig{})
				return err == nil
			}, testenv.Timeout(), time.Millisecond)
			return
		}
	}
	t.Skip("this device takes more QPs than are tried")
}

func TestLeaveFromAHandler(t *testing.T) {
	eachDispatch(t, func(t *testing.T, l *loop.Loop) {
		in, left, kept := newInbox(), testenv.MulticastGroup(), testenv.MulticastGroup()
		e := rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{OnDatagram: func(e *mcast.Endpoint, d mcast.Datagram) {
			in.take(e, d)
			if d.Group.String() == left {
				d.Group.Leave()
			}
		}})
		rig.Join(t, e, left, mcast.JoinConfig{})
		rig.Join(t, e, kept, mcast.JoinConfig{})
		publisher := rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{})
		toLeft, toKept := rig.Join(t, publisher, left, mcast.JoinConfig{SendOnly: true}), rig.Join(t, publisher, kept, mcast.JoinConfig{SendOnly: true})
		for i := range 30 {
			require.NoError(t, toLeft.Publish([]byte(strconv.Itoa(i))))
		}
		assert.Equal(t, "0", in.next(t))
		require.NoError(t, publisher.Flush(testenv.Context(t)))
		require.NoError(t, toKept.Publish([]byte("end")))
		assert.Equal(t, "end", in.next(t))
	})
}

func TestPendingJoin(t *testing.T) {
	in, group, results := newInbox(), testenv.MulticastGroup(), make(chan error, 4)
	e := rig.OpenMulticast(t, rig.NewTidyLoop(t, loop.Config{Inline: true}), mcast.Config{}, in.handler())
	// While an inline callback runs, no join can complete.
	require.NoError(t, e.Do(func() {
		_, err := e.Join(t.Context(), group, mcast.JoinConfig{})
		assert.ErrorContains(t, err, "inline")
		assert.NoError(t, e.JoinFunc(group, mcast.JoinConfig{}, func(_ *mcast.Group, err error) { results <- err }))
		assert.NoError(t, e.Leave(group))
		assert.NoError(t, e.JoinFunc(group, mcast.JoinConfig{}, func(g *mcast.Group, err error) {
			results <- err
			if err == nil {
				assert.NoError(t, g.Publish([]byte("in")))
			}
		}))
	}))
	assert.ErrorIs(t, testenv.Receive(t, results), mcast.ErrNotJoined)
	assert.NoError(t, testenv.Receive(t, results))
	assert.Equal(t, "in", in.next(t))

	require.NoError(t, e.Do(func() {
		assert.NoError(t, e.JoinFunc(testenv.MulticastGroup(), mcast.JoinConfig{}, func(_ *mcast.Group, err error) { results <- err }))
		e.Abort(nil)
	}))
	assert.ErrorIs(t, testenv.Receive(t, results), net.ErrClosed)
}

func TestJoinFromACallbackWithOneWorker(t *testing.T) {
	done := make(chan error, 1)
	rig.OpenMulticast(t, rig.NewTidyLoop(t, loop.Config{Workers: 1}), mcast.Config{}, mcast.Handler{OnOpen: func(e *mcast.Endpoint) {
		_, err := e.Join(testenv.Context(t), testenv.MulticastGroup(), mcast.JoinConfig{})
		done <- err
	}})
	assert.NoError(t, testenv.Receive(t, done))
}

func TestAcceptedSendsOutliveLeaveAndClose(t *testing.T) {
	for name, end := range map[string]func(*mcast.Group){
		"Leave": (*mcast.Group).Leave,
		"Close": func(g *mcast.Group) { _ = g.Endpoint().Close() },
	} {
		t.Run(name, func(t *testing.T) {
			l, in, group := rig.NewTidyLoop(t, loop.Config{}), newInbox(), testenv.MulticastGroup()
			rig.Join(t, rig.OpenMulticast(t, l, mcast.Config{}, in.handler()), group, mcast.JoinConfig{})
			g := rig.Join(t, rig.OpenMulticast(t, l, mcast.Config{SendDepth: 2}, mcast.Handler{}), group, mcast.JoinConfig{})
			for i := range 100 {
				require.NoError(t, g.Publish([]byte(strconv.Itoa(i))))
			}
			end(g)
			for i := range 100 {
				require.Equal(t, strconv.Itoa(i), in.next(t))
			}
		})
	}
}

func TestPanicEndsOnlyThatMember(t *testing.T) {
	eachDispatch(t, func(t *testing.T, l *loop.Loop) {
		in, group, closed := newInbox(), testenv.MulticastGroup(), make(chan error, 1)
		doomed := rig.Join(t, rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{
			OnDatagram: func(*mcast.Endpoint, mcast.Datagram) { panic("boom") },
			OnClose:    func(_ *mcast.Endpoint, err error) { closed <- err },
		}), group, mcast.JoinConfig{})
		g := rig.Join(t, rig.OpenMulticast(t, l, mcast.Config{}, in.handler()), group, mcast.JoinConfig{})
		require.NoError(t, g.Publish([]byte("one")))
		assert.ErrorAs(t, testenv.Receive(t, closed), new(*qpactor.PanicError))
		assert.ErrorIs(t, doomed.Publish(nil), net.ErrClosed)
		require.NoError(t, g.Publish([]byte("two")))
		assert.Equal(t, []string{"one", "two"}, []string{in.next(t), in.next(t)})
	})
}

func TestMembershipSurvivesAFailedQP(t *testing.T) {
	in := newInbox()
	e := rig.OpenMulticast(t, rig.NewTidyLoop(t, loop.Config{}), mcast.Config{}, in.handler())
	g := rig.Join(t, e, testenv.MulticastGroup(), mcast.JoinConfig{})
	require.NoError(t, e.QP().Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState))
	require.Eventually(t, func() bool { return e.Stats().Recoveries > 0 }, testenv.Timeout(), time.Millisecond)
	require.NoError(t, g.Publish([]byte("back")))
	assert.Equal(t, "back", in.next(t))
}

func TestChurnUnderTraffic(t *testing.T) {
	testenv.CheckLeaks(t)
	eachDispatch(t, func(t *testing.T, l *loop.Loop) {
		var left sync.Map
		addrs := []string{testenv.MulticastGroup(), testenv.MulticastGroup(), testenv.MulticastGroup()}
		heard := map[string]chan *mcast.Group{}
		publisher := rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{})
		for _, addr := range addrs {
			heard[addr] = make(chan *mcast.Group, 1)
		}
		subscriber := rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) {
			_, late := left.Load(d.Group)
			assert.False(t, late, "a callback started after Leave")
			assert.Equal(t, d.Group.String(), string(d.Data))
			select {
			case heard[d.Group.String()] <- d.Group:
			default:
			}
		}})
		ctx, stop := context.WithCancel(testenv.Context(t))
		var traffic, churn sync.WaitGroup
		for _, addr := range addrs {
			out := rig.Join(t, publisher, addr, mcast.JoinConfig{SendOnly: true})
			traffic.Go(func() {
				for ctx.Err() == nil && out.Publish([]byte(addr)) == nil && out.Publish([]byte(addr)) == nil {
					_ = publisher.Flush(ctx)
				}
			})
			churn.Go(func() {
				for round := range testenv.Scale(60, 12) {
					if round%3 == 0 {
						assert.NoError(t, subscriber.JoinFunc(addr, mcast.JoinConfig{}, nil))
						time.Sleep(time.Duration(round) * 5 * time.Microsecond)
						assert.NoError(t, subscriber.Leave(addr))
					}
					g, err := subscriber.Join(ctx, addr, mcast.JoinConfig{})
					if !assert.NoError(t, err) {
						return
					}
					for from := (*mcast.Group)(nil); from != g; {
						select {
						case from = <-heard[addr]:
						case <-ctx.Done():
							t.Error("a member heard nothing")
							return
						}
					}
					g.Leave()
					left.Store(g, true)
				}
			})
		}
		churn.Wait()
		stop()
		traffic.Wait()
	})
}

// relay returns a func that publishes a burst and waits until a subscriber has it all.
func relay(t testing.TB, l *loop.Loop, size, burst int) func() {
	group, data, done, count := testenv.MulticastGroup(), make([]byte, size), make(chan struct{}, 1), 0
	rig.Join(t, rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{OnDatagram: func(*mcast.Endpoint, mcast.Datagram) {
		count++
		if count%burst == 0 {
			done <- struct{}{}
		}
	}}), group, mcast.JoinConfig{})
	g := rig.Join(t, rig.OpenMulticast(t, l, mcast.Config{}, mcast.Handler{}), group, mcast.JoinConfig{SendOnly: true})
	run := func() {
		for range burst {
			if err := g.Publish(data); err != nil {
				t.Fatal(err)
			}
		}
		<-done
	}
	for range 20 {
		run()
	}
	return run
}

func TestAllocatesNothing(t *testing.T) {
	probe := []byte{0}
	bufpool.Poison(probe)
	if probe[0] != 0 {
		t.Skip("the race detector allocates")
	}
	eachDispatch(t, func(t *testing.T, l *loop.Loop) {
		for _, size := range []int{16, 1000} {
			burst := relay(t, l, size, 4)
			assert.Zero(t, testing.AllocsPerRun(testenv.Scale(300, 50), burst), "%d bytes", size)
		}
	})
}

func BenchmarkPublish(b *testing.B) {
	const burst = 32
	for _, size := range []int{64, 1024} {
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			run := relay(b, rig.NewTidyLoop(b, loop.Config{}), size, burst)
			b.ReportAllocs()
			for b.Loop() {
				run()
			}
			b.ReportMetric(float64(b.N*burst)/b.Elapsed().Seconds(), "datagrams/s")
		})
	}
}
