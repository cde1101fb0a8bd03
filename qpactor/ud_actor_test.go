package qpactor_test

import (
	"context"
	"errors"
	"net"
	"runtime"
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
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestEndpointCallbacksAreSerialAndBracketed(t *testing.T) {
	testenv.CheckLeaks(t)
	eachUDDispatch(t, func(t *testing.T, l *loop.Loop) {
		const each = 50
		type log struct{ calls []string }
		note := func(e *qpactor.Endpoint, what string) {
			state := qpactor.EndpointState[log](e)
			state.calls = append(state.calls, what)
			if len(state.calls) == 1+3*each {
				assert.NoError(t, e.Close())
			}
		}
		closed, completions := make(chan []string, 2), 0
		e := rig.OpenEndpoint(t, l, udConfig{}, udHandler{
			OnOpen:       func(e *qpactor.Endpoint) { note(e, "open") },
			OnDatagram:   func(e *qpactor.Endpoint, _ qpactor.Datagram) { note(e, "datagram") },
			OnCompletion: func(*qpactor.Endpoint, verbs.Completion) { completions++ },
			OnClose: func(e *qpactor.Endpoint, err error) {
				assert.NoError(t, err)
				closed <- qpactor.EndpointState[log](e).calls
			},
		})
		self := rig.PeerOf(t, e, e)
		e.AfterFunc(time.Hour, func() { t.Error("a timer outlived its endpoint") })
		var wg sync.WaitGroup
		for range each {
			wg.Go(func() { assert.NoError(t, e.Send(self, nil)) })
			wg.Go(func() { assert.NoError(t, e.Do(func() { note(e, "func") })) })
			e.AfterFunc(time.Millisecond, func() { note(e, "timer") })
		}
		wg.Wait()
		calls := testenv.Receive(t, closed)
		assert.Equal(t, "open", calls[0])
		assert.Len(t, calls, 1+3*each)
		assert.Greater(t, completions, each)
		assert.ErrorIs(t, e.Send(self, nil), net.ErrClosed)
		assert.ErrorIs(t, e.Do(func() {}), net.ErrClosed)
		assert.ErrorIs(t, e.FlushFunc(nil), net.ErrClosed)
		require.NoError(t, l.Close())
		assert.Empty(t, closed)
	})
}

func TestEndpointCrashEndsOnlyThatEndpoint(t *testing.T) {
	for name, crash := range map[string]func(){"panic": func() { panic("boom") }, "Goexit": runtime.Goexit} {
		t.Run(name, func(t *testing.T) {
			eachUDDispatch(t, func(t *testing.T, l *loop.Loop) {
				closed, got := make(chan error, 8), newUDRecorder()
				onClose := func(_ *qpactor.Endpoint, err error) {
					closed <- err
					crash()
				}
				address := rig.ListenEndpoints(t, l, udConfig{}, udHandler{OnClose: onClose, OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
					if len(d.Data) == 0 {
						crash()
					}
					echoDatagram(e, d)
				}})
				e := rig.DialEndpoint(t, l, address, udConfig{}, got.Handler())
				require.NoError(t, e.Send(e.Peer(), nil))
				cause, ok := errors.AsType[*qpactor.PanicError](testenv.Receive(t, closed))
				require.True(t, ok)
				assert.Contains(t, string(cause.Stack), "ud_actor_test.go")

				successor, _, err := e.Resolve(testenv.Context(t), address, nil)
				require.NoError(t, err)
				require.NoError(t, e.Send(successor, []byte("still here")))
				assert.Equal(t, "still here", string(testenv.Receive(t, got.datagrams).Data))

				for _, perRequest := range []bool{false, true} {
					address = rig.ListenEndpoints(t, l, udConfig{PerRequest: perRequest}, udHandler{OnClose: onClose, OnRequest: func(r *qpactor.EndpointRequest) {
						_, _ = r.Accept(nil)
						crash()
					}})
					_, _, err = e.Resolve(testenv.Context(t), address, nil)
					assert.ErrorIs(t, err, cmevents.ErrRejected)
					assert.ErrorAs(t, testenv.Receive(t, closed), new(*qpactor.PanicError))
				}
			})
		})
	}
}

func TestEndpointMailboxIsBounded(t *testing.T) {
	const mailbox, burst = 20, 100
	l, got := udLoop(t, loop.Config{Workers: 2}), newUDRecorder()
	release, handler := make(chan struct{}), got.Handler()
	handler.OnOpen = func(*qpactor.Endpoint) { <-release }
	slow, sender := rig.OpenEndpoint(t, l, udConfig{MailboxSize: mailbox, RecvDepth: 8}, handler), rig.OpenEndpoint(t, l, udConfig{}, udHandler{})
	for i := range uint64(burst) {
		require.NoError(t, sender.Send(rig.PeerOf(t, sender, slow), testenv.Pattern(int(i), 100)))
		testenv.Eventually(t, func() bool { s := slow.Stats(); return s.DatagramsReceived+s.Dropped > i })
	}
	assert.Equal(t, mailbox, slow.Stats().Undelivered)
	assert.EqualValues(t, burst-mailbox, slow.Stats().Dropped)
	assert.EqualValues(t, burst-mailbox, l.Stats().Dropped)
	require.NoError(t, slow.Close())
	close(release)
	require.NoError(t, testenv.Receive(t, got.Closed))
	require.Len(t, got.datagrams, mailbox, "what had arrived is delivered before OnClose")
	for i := range mailbox {
		d := <-got.datagrams
		assert.Equal(t, testenv.Pattern(i, 100), d.Data)
		assert.Equal(t, sender.QPNumber(), d.From.QPNumber)
	}
}

func TestEndpointSendQueueIsBounded(t *testing.T) {
	l := udLoop(t, loop.Config{Inline: true})
	writable, filled := make(chan struct{}, 1024), make(chan int, 1)
	e := rig.OpenEndpoint(t, l, udConfig{HighWater: 1000}, udHandler{OnWritable: func(*qpactor.Endpoint) { writable <- struct{}{} }})
	to := rig.PeerOf(t, e, rig.OpenEndpoint(t, l, udConfig{}, udHandler{}))
	// Nothing is posted while an inline callback runs.
	require.NoError(t, e.Do(func() {
		n := 0
		for ; e.Send(to, make([]byte, 36)) == nil; n++ {
		}
		assert.ErrorIs(t, e.Send(to, nil), qpactor.ErrWouldBlock)
		assert.ErrorContains(t, e.SendContext(t.Context(), to, nil), "inline")
		assert.ErrorContains(t, e.Flush(t.Context()), "inline")
		filled <- n
	}))
	assert.Equal(t, 10, testenv.Receive(t, filled))
	testenv.Receive(t, writable)
	for range 200 {
		require.NoError(t, e.SendContext(testenv.Context(t), to, make([]byte, 500)))
	}
	flushed := make(chan error, 1)
	require.NoError(t, e.FlushFunc(func(err error) { flushed <- err }))
	require.NoError(t, testenv.Receive(t, flushed))
	assert.EqualValues(t, 210, e.Stats().DatagramsSent)

	inside, release := make(chan struct{}), make(chan struct{})
	defer close(release)
	require.NoError(t, e.Do(func() { close(inside); <-release }))
	testenv.Receive(t, inside)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	require.NoError(t, e.Send(to, make([]byte, 1000)))
	assert.ErrorIs(t, e.SendContext(ctx, to, nil), context.DeadlineExceeded)
	assert.ErrorIs(t, e.Flush(ctx), context.DeadlineExceeded)
}

func TestEndpointRepliesNeverBlock(t *testing.T) {
	eachUDDispatch(t, func(t *testing.T, l *loop.Loop) {
		const burst = 100
		got := newUDRecorder()
		address := rig.ListenEndpoints(t, l, udConfig{HighWater: 256, SendDepth: 2}, udHandler{OnDatagram: echoDatagram})
		e := rig.DialEndpoint(t, l, address, udConfig{}, got.Handler())
		for i := range burst {
			require.NoError(t, e.Send(e.Peer(), testenv.Pattern(i, 200)))
		}
		for i := range burst {
			require.Equal(t, testenv.Pattern(i, 200), testenv.Receive(t, got.datagrams).Data)
		}
	})
}

func TestEndpointCallbackMayWaitWithOneWorker(t *testing.T) {
	l, done := udLoop(t, loop.Config{Workers: 1}), make(chan error, 1)
	address := rig.ListenEndpoints(t, l, udConfig{}, udHandler{})
	rig.OpenEndpoint(t, l, udConfig{HighWater: 1}, udHandler{OnOpen: func(e *qpactor.Endpoint) {
		ctx := testenv.Context(t)
		peer, _, err := e.Resolve(ctx, address, nil)
		_, dialErr := qpactor.DialEndpoint(ctx, l, address, udConfig{}, udHandler{})
		done <- errors.Join(err, dialErr, e.SendContext(ctx, peer, nil), e.SendContext(ctx, peer, nil), e.Flush(ctx))
	}})
	assert.NoError(t, testenv.Receive(t, done))
}

func TestEndpointCloseAndShutdownLetSendsFinish(t *testing.T) {
	for _, shutdown := range []bool{false, true} {
		const burst = 100
		got, sender := newUDRecorder(), newUDRecorder()
		receiver, l := rig.OpenEndpoint(t, udLoop(t, loop.Config{}), udConfig{}, got.Handler()), udLoop(t, loop.Config{})
		e := rig.OpenEndpoint(t, l, udConfig{SendDepth: 4}, sender.Handler())
		to := rig.PeerOf(t, e, receiver)
		require.NoError(t, e.Do(func() {
			for i := range burst {
				assert.NoError(t, e.Send(to, testenv.Pattern(i, 300)))
			}
			if shutdown {
				l.BeginShutdown(context.Background())
			} else {
				assert.NoError(t, e.Close())
			}
			e.Abort(e.Send(to, nil))
		}))
		require.NoError(t, testenv.Receive(t, sender.Closed))
		for i := range burst {
			require.Equal(t, testenv.Pattern(i, 300), testenv.Receive(t, got.datagrams).Data)
		}
		require.NoError(t, l.Close())
		_, err := qpactor.OpenEndpoint(l, udConfig{LocalAddr: testenv.Host()}, udHandler{})
		assert.ErrorIs(t, err, loop.ErrClosed)
	}
}

func TestEndpointAbortAnswersEverything(t *testing.T) {
	l, got, flushed := udLoop(t, loop.Config{Inline: true}), newUDRecorder(), make(chan error, 1)
	e, cause := rig.OpenEndpoint(t, l, udConfig{}, got.Handler()), errors.New("enough")
	self := rig.PeerOf(t, e, e)
	require.NoError(t, e.Do(func() {
		for range 10 {
			assert.NoError(t, e.Send(self, make([]byte, 300)))
		}
		assert.NoError(t, e.FlushFunc(func(err error) { flushed <- err }))
		e.Abort(cause)
		e.Abort(errors.New("too late"))
	}))
	err := testenv.Receive(t, got.Closed)
	assert.ErrorIs(t, err, qpactor.ErrAborted)
	assert.ErrorIs(t, err, cause)
	require.Len(t, flushed, 1)
	assert.ErrorIs(t, <-flushed, cause)
	assert.EqualValues(t, 10, e.Stats().Unsent)
}

func TestEndpointsEndWithTheirLoopAtAnyMoment(t *testing.T) {
	testenv.CheckLeaks(t)
	for round := range testenv.Scale(40, 6) {
		l := udLoop(t, loop.Config{Inline: round%4 == 3})
		address := rig.ListenEndpoints(t, l, udConfig{PerRequest: round%2 == 0}, udHandler{
			OnDatagram: echoDatagram, OnRequest: func(r *qpactor.EndpointRequest) { _, _ = r.Accept(nil) },
		})
		var wg sync.WaitGroup
		started := make(chan struct{}, 64)
		for range 4 {
			wg.Go(func() {
				for range 8 {
					started <- struct{}{}
					if e, err := qpactor.DialEndpoint(t.Context(), l, address, udConfig{RecvDepth: 8}, udHandler{OnDatagram: echoDatagram}); err == nil {
						_ = e.Send(e.Peer(), make([]byte, 100))
					}
				}
			})
		}
		for range 1 + round%16 {
			testenv.Receive(t, started)
		}
		require.NoError(t, l.Shutdown(testenv.Context(t)))
		wg.Wait()
	}
}

// udPingPong returns a func that makes one round trip, with the pools and queues already grown.
func udPingPong(t testing.TB, l *loop.Loop, size int) func() {
	back, data := make(chan struct{}, 1), make([]byte, size)
	e := rig.DialEndpoint(t, l, rig.ListenEndpoints(t, l, udConfig{}, udHandler{OnDatagram: echoDatagram}), udConfig{},
		udHandler{OnDatagram: func(*qpactor.Endpoint, qpactor.Datagram) { back <- struct{}{} }})
	trip := func() {
		if err := e.Send(e.Peer(), data); err != nil {
			t.Fatal(err)
		}
		<-back
	}
	for range 20 {
		trip()
	}
	return trip
}

func TestEndpointAllocatesNothing(t *testing.T) {
	probe := []byte{0}
	bufpool.Poison(probe)
	if probe[0] != 0 {
		t.Skip("the race detector allocates")
	}
	eachUDDispatch(t, func(t *testing.T, l *loop.Loop) {
		for _, size := range []int{16, 1000} {
			trip := udPingPong(t, l, size)
			assert.Zero(t, testing.AllocsPerRun(testenv.Scale(500, 100), trip), "%d bytes", size)
		}
	})
}

func BenchmarkEndpointPingPong(b *testing.B) {
	for name, size := range map[string]int{"64": 64, "1024": 1024} {
		b.Run(name, func(b *testing.B) {
			trip := udPingPong(b, udLoop(b, loop.Config{}), size)
			b.ReportAllocs()
			for b.Loop() {
				trip()
			}
		})
	}
}
