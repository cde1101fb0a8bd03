package qpactor_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// faultyUDLoop starts a loop that must leave nothing open on its provider.
func faultyUDLoop(t *testing.T, config faulty.Config) (*loop.Loop, *faulty.Provider) {
	stack, name := rig.Faulty(t, config)
	return udLoop(t, loop.Config{Provider: name}), stack
}

func TestEndpointCarriesOnAfterAFailedPath(t *testing.T) {
	l, got, failures := udLoop(t, loop.Config{}), newUDRecorder(), make(chan qpactor.Peer, 4)
	e := rig.OpenEndpoint(t, l, udConfig{MaxHandles: 1}, udHandler{OnSendError: func(_ *qpactor.Endpoint, to qpactor.Peer, err error) {
		assert.ErrorContains(t, err, "send to")
		failures <- to
	}})
	good := rig.PeerOf(t, e, rig.OpenEndpoint(t, l, udConfig{}, got.Handler()))
	bad := good
	bad.Path.Global = false
	require.NoError(t, errors.Join(e.Send(bad, nil), e.Send(bad, make([]byte, 200)), e.Send(good, []byte("after"))))
	assert.Equal(t, "after", string(testenv.Receive(t, got.datagrams).Data))
	assert.Equal(t, bad, testenv.Receive(t, failures))
	assert.Equal(t, bad, testenv.Receive(t, failures))
	assert.Error(t, e.Flush(testenv.Context(t)))
	assert.NoError(t, e.Flush(testenv.Context(t)), "a failure is reported once")
	assert.EqualValues(t, 2, e.Stats().Unsent)
	assert.EqualValues(t, 2, l.Stats().Dropped)
}

func TestEndpointRecoversFromTheErrorState(t *testing.T) {
	eachUDDispatch(t, func(t *testing.T, l *loop.Loop) {
		got := newUDRecorder()
		e := rig.DialEndpoint(t, l, rig.ListenEndpoints(t, l, udConfig{}, udHandler{OnDatagram: echoDatagram}), udConfig{RecvDepth: 8}, got.Handler())
		for round := range uint64(3) {
			require.NoError(t, e.QP().Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState))
			testenv.Eventually(t, func() bool { return e.Stats().Recoveries > round })
			for i := range 20 {
				require.NoError(t, e.Send(e.Peer(), testenv.Pattern(i, 100)))
				require.Equal(t, testenv.Pattern(i, 100), testenv.Receive(t, got.datagrams).Data)
			}
			require.NoError(t, e.Flush(testenv.Context(t)))
		}
	})
}

func TestEndpointCarriesOnAfterAFailedSend(t *testing.T) {
	eachUDDispatch(t, func(t *testing.T, l *loop.Loop) {
		got, failures := newUDRecorder(), make(chan error, 8)
		handler := got.Handler()
		handler.OnSendError = func(_ *qpactor.Endpoint, _ qpactor.Peer, err error) { failures <- err }
		e, target := rig.OpenEndpoint(t, l, udConfig{}, handler), rig.OpenEndpoint(t, l, udConfig{}, got.Handler())
		to := rig.PeerOf(t, e, target)
		for round := range 3 {
			broken, err := e.Memory().NewBuffer(300)
			require.NoError(t, err)
			mend := qpactor.SpoilKey(broken)
			require.NoError(t, errors.Join(e.Send(to, []byte{0}), e.SendBuffer(to, broken), e.Send(to, []byte{1}), e.Send(to, testenv.Pattern(2, 100))))
			assert.ErrorAs(t, testenv.Receive(t, failures), new(*verbs.CompletionError))
			mend()
			for _, want := range [][]byte{{0}, {1}, testenv.Pattern(2, 100)} {
				assert.Equal(t, want, testenv.Receive(t, got.datagrams).Data)
			}
			assert.Error(t, e.Flush(testenv.Context(t)))
			assert.EqualValues(t, round+1, e.Stats().Unsent)
		}
		require.NoError(t, target.Send(rig.PeerOf(t, target, e), []byte("back")))
		assert.Equal(t, "back", string(testenv.Receive(t, got.datagrams).Data))
		assert.EqualValues(t, 3, e.Stats().Recoveries)
	})
}

func TestEndpointIsNotHeldUpByASlowHandle(t *testing.T) {
	l, stack := faultyUDLoop(t, faulty.Config{})
	got, closed := newUDRecorder(), newUDRecorder()
	e := rig.OpenEndpoint(t, l, udConfig{CloseTimeout: 20 * time.Millisecond}, closed.Handler())
	near := rig.PeerOf(t, e, rig.OpenEndpoint(t, l, udConfig{}, got.Handler()))
	far := near
	far.Path.HopLimit++

	var calls atomic.Int32
	release := make(chan struct{})
	stack.SetHook(func(call faulty.Call) error {
		if call == faulty.NewAH && calls.Add(1) == 1 {
			<-release
		}
		return nil
	})
	require.NoError(t, e.Send(far, []byte("far")))
	testenv.Eventually(t, func() bool { return calls.Load() == 1 })
	require.NoError(t, e.Send(near, []byte("near")))
	assert.Equal(t, "near", string(testenv.Receive(t, got.datagrams).Data))

	require.NoError(t, e.Close())
	testenv.Eventually(t, func() bool { return qpactor.IsStopping(e) })
	close(release)
	assert.ErrorIs(t, testenv.Receive(t, closed.Closed), qpactor.ErrStalled)
	assert.EqualValues(t, 1, e.Stats().Unsent)
}

func TestEndpointOnAnUnrulyDevice(t *testing.T) {
	for seed := range uint64(testenv.Scale(4, 1)) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			l, _ := faultyUDLoop(t, faulty.Config{Seed: seed, MaxDelay: time.Millisecond, Garbage: true, NoInline: true, WithholdFlushes: seed == 1})
			got := newUDRecorder()
			e := rig.DialEndpoint(t, l, rig.ListenEndpoints(t, l, udConfig{}, udHandler{OnDatagram: echoDatagram}), udConfig{SendDepth: 4}, got.Handler())
			for i := range 50 {
				require.NoError(t, e.Send(e.Peer(), testenv.Pattern(i, 4*i)))
			}
			for i := range 50 {
				require.Equal(t, testenv.Pattern(i, 4*i), testenv.Receive(t, got.datagrams).Data)
			}
		})
	}
}

func TestEndpointEndsWithItsDevice(t *testing.T) {
	l, stack := faultyUDLoop(t, faulty.Config{})
	client, server := newUDRecorder(), newUDRecorder()
	e := rig.DialEndpoint(t, l, rig.ListenEndpoints(t, l, udConfig{}, server.Handler()), udConfig{}, client.Handler())
	require.NoError(t, e.Send(e.Peer(), make([]byte, 200)))
	stack.RemoveDevices()
	assert.ErrorIs(t, testenv.Receive(t, client.Closed), cmevents.ErrDeviceRemoved)
	assert.ErrorIs(t, testenv.Receive(t, server.Closed), cmevents.ErrDeviceRemoved)
	assert.ErrorIs(t, e.Send(e.Peer(), nil), net.ErrClosed)
}

func TestEndpointThatCannotBeRepairedSaysSo(t *testing.T) {
	l, stack := faultyUDLoop(t, faulty.Config{})
	got := newUDRecorder()
	e := rig.OpenEndpoint(t, l, udConfig{}, got.Handler())
	stack.FailNth(faulty.ModifyQP, 3, syscall.EIO)
	require.NoError(t, e.QP().Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState))
	err := testenv.Receive(t, got.Closed)
	assert.ErrorIs(t, err, syscall.EIO)
	assert.ErrorContains(t, err, "could not be brought back")
}

func TestEndpointSetUpFailsCleanlyAtEveryStep(t *testing.T) {
	calls := []faulty.Call{
		faulty.NewID, faulty.Bind, faulty.AddrResult, faulty.RouteResult, faulty.Connect,
		faulty.Accept, faulty.InitQPAttr, faulty.Register, faulty.NewCQ, faulty.NewQP,
	}
	for i, call := range calls {
		for n := 1; n <= testenv.Scale(4, 1); n++ {
			t.Run(fmt.Sprint(call, " ", n), func(t *testing.T) {
				l, stack := faultyUDLoop(t, faulty.Config{})
				var open atomic.Int32
				handler := udHandler{
					OnOpen:    func(*qpactor.Endpoint) { open.Add(1) },
					OnCMEvent: func(*qpactor.Endpoint, cmevents.Event) {},
				}
				config := udConfig{PerRequest: (i+n)%2 == 0, RecvDepth: 4}
				address := rig.ListenEndpoints(t, l, config, handler)
				failed := stack.FailNth(call, n, syscall.EIO)
				ctx, cancel := context.WithTimeout(t.Context(), testenv.Timeout())
				defer cancel()
				if _, err := qpactor.DialEndpoint(ctx, l, address, config, handler); err != nil {
					assert.True(t, failed(), "%v", err)
					assert.NoError(t, ctx.Err())
				}
				stack.SetHook(nil)
				rig.DialEndpoint(t, l, address, config, handler)
				testenv.Eventually(t, func() bool { return open.Load() >= 2 })
			})
		}
	}
}

func TestADatagramThatBeatsTheOpeningIsDeliveredWithoutAnother(t *testing.T) {
	l, stack := faultyUDLoop(t, faulty.Config{})
	got, accepted, held := newUDRecorder(), make(chan *qpactor.Endpoint, 1), make(chan struct{})
	address := rig.ListenEndpoints(t, l, udConfig{PerRequest: true}, udHandler{
		OnDatagram: got.Handler().OnDatagram,
		OnRequest: func(r *qpactor.EndpointRequest) {
			e, err := r.Accept(nil)
			assert.NoError(t, err)
			accepted <- e
		},
	})
	client := rig.OpenEndpoint(t, l, udConfig{}, udHandler{})
	accepting, release := make(chan struct{}), sync.OnceFunc(func() { close(held) })
	defer release()
	stack.SetHook(func(call faulty.Call) error {
		if call == faulty.Accept {
			close(accepting)
			<-held
		}
		return nil
	})
	resolved := make(chan error, 1)
	go func() {
		_, _, err := client.Resolve(testenv.Context(t), address, nil)
		resolved <- err
	}()
	// A real peer can send as soon as the call of Accept has answered it, and before that call has returned.
	testenv.Receive(t, accepting)
	server := testenv.Receive(t, accepted)
	require.NoError(t, client.Send(rig.PeerOf(t, client, server), []byte("early")))
	testenv.Eventually(t, func() bool { return server.Stats().Undelivered == 1 && l.Stats().BusyWorkers == 0 })
	release()
	require.NoError(t, testenv.Receive(t, resolved))
	assert.Equal(t, "early", string(testenv.Receive(t, got.datagrams).Data))
}
