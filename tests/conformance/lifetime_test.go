package conformance

import (
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// parts lists a client's objects in an order in which they can close.
func (e *end) parts() []io.Closer {
	return []io.Closer{e.qp, e.id, e.events, e.mr, e.cq, e.channel, e.pd}
}

// calls has one call of each method that can fail.
func (e *end) calls() map[string]func() error {
	var polled [4]verbs.Completion
	addr := anyPort(testenv.Host())
	discard := func(object io.Closer, err error) error {
		if err != nil {
			return err
		}
		return object.Close()
	}
	return map[string]func() error{
		"PostSend":     func() error { return errOf(e.qp.PostSend(verbs.SendWR{Inline: []byte("x")})) },
		"PostRecv":     func() error { return errOf(e.qp.PostRecv(verbs.RecvWR{SGEs: e.span(0, 8)})) },
		"Query":        func() error { return errOf(e.qp.Query()) },
		"Modify":       func() error { return e.qp.Modify(verbs.QPAttr{MinRNRTimer: 1}, verbs.AttrMinRNRTimer) },
		"Poll":         func() error { return errOf(e.cq.Poll(polled[:])) },
		"Arm":          e.cq.Arm,
		"NewMR":        func() error { return discard(e.pd.NewMR(8, 0)) },
		"NewQP":        func() error { return discard(e.pd.NewQP(e.config)) },
		"NewCQ":        func() error { return discard(e.device.NewCQ(1, e.channel)) },
		"NewID":        func() error { return discard(e.events.NewID(cmevents.SpaceTCP)) },
		"next CQ":      func() error { _, _, err := e.channel.Next(); return err },
		"next event":   func() error { _, _, err := e.events.Next(); return err },
		"Bind":         func() error { return e.id.Bind(addr) },
		"Listen":       func() error { return e.id.Listen(0) },
		"ResolveAddr":  func() error { return e.id.ResolveAddr(netip.AddrPort{}, addr, 0) },
		"ResolveRoute": func() error { return e.id.ResolveRoute(0) },
		"ID.NewQP":     func() error { return discard(e.id.NewQP(e.pd, e.config)) },
		"Connect":      func() error { return e.id.Connect(e.param) },
		"Notify":       e.id.NotifyEstablished,
		"Migrate":      func() error { return e.id.Migrate(e.events) },
		"SetTOS":       func() error { return e.id.SetTOS(0) },
		"Disconnect":   e.id.Disconnect,
	}
}

func TestClosingInTheWrongOrderChangesNothing(t *testing.T) {
	client, server := connected(t)
	for _, part := range []io.Closer{client.pd, client.cq, client.channel, client.id, client.events} {
		err := part.Close()
		assert.ErrorIs(t, err, syscall.EBUSY, "%T", part)
		assert.ErrorContains(t, err, "first")
	}
	client.sendTo(server, "unharmed")
	require.NoError(t, client.id.Disconnect())
	server.expect(cmevents.EventDisconnected)
}

func TestClosedObjectsFailAndCloseAgain(t *testing.T) {
	testenv.CheckLeaks(t)
	client, _ := connected(t)
	for _, part := range client.parts() {
		require.NoError(t, part.Close(), "%T", part)
		require.NoError(t, part.Close(), "%T", part)
	}
	for name, call := range client.calls() {
		assert.ErrorIs(t, call(), net.ErrClosed, name)
	}
	assert.Equal(t, -1, client.channel.FD())
	assert.Equal(t, -1, client.events.FD())
	assert.NotEmpty(t, client.id.String()+client.qp.String())
}

func TestCloseEndsEveryWait(t *testing.T) {
	testenv.CheckLeaks(t)
	e, ctx := newEnd(t), testenv.Context(t)
	async := own(e.device.NewAsyncQueue()).in(t)
	var waiters sync.WaitGroup
	for range 2 {
		waiters.Go(func() { assert.ErrorIs(t, errOf(e.channel.Wait(ctx)), net.ErrClosed) })
		waiters.Go(func() { assert.ErrorIs(t, errOf(e.events.Wait(ctx)), net.ErrClosed) })
		waiters.Go(func() { assert.ErrorIs(t, errOf(async.Wait(ctx)), net.ErrClosed) })
	}
	assert.Eventually(t, func() bool { return parkedWaiters() == 6 }, testenv.Timeout(), time.Millisecond)
	assert.NoError(t, errors.Join(e.cq.Close(), e.channel.Close(), e.events.Close(), async.Close()))
	waiters.Wait()
}

func TestUnfetchedEventsDoNotHoldUpClose(t *testing.T) {
	client, server := connected(t)
	require.NoError(t, client.cq.Arm())
	client.postRecv(1, nil)
	require.NoError(t, errors.Join(server.id.Disconnect(), client.id.Disconnect()))
	require.True(t, readable(t, client.channel.FD(), true))
	require.True(t, readable(t, client.events.FD(), true))
	require.NoError(t, errors.Join(client.qp.Close(), client.cq.Close(), client.id.Close()))
	_, gotCQ, err := client.channel.Next()
	require.NoError(t, err)
	_, gotEvent, err := client.events.Next()
	require.NoError(t, err)
	assert.False(t, gotCQ || gotEvent)
}

func TestCloseRacesWithEveryCall(t *testing.T) {
	testenv.CheckLeaks(t)
	for seed := range testenv.Scale(20, 4) {
		client, _ := connected(t)
		ctx := testenv.Context(t)
		var racers sync.WaitGroup
		for _, call := range client.calls() {
			racers.Go(func() {
				for range 10 {
					_ = call()
					runtime.Gosched()
				}
			})
		}
		for closer := range 2 {
			racers.Go(func() {
				random := rand.New(rand.NewPCG(uint64(seed), uint64(closer)))
				for open := client.parts(); len(open) > 0 && assert.NoError(t, ctx.Err()); runtime.Gosched() {
					i := random.IntN(len(open))
					if err := open[i].Close(); !errors.Is(err, syscall.EBUSY) {
						assert.NoError(t, err)
						open = slices.Delete(open, i, i+1)
					}
				}
			})
		}
		racers.Wait()
	}
}

// Where the library fails to keep these two calls apart on iWARP, the kernel can hang or crash.
func TestADisconnectRacesWithTheCloseOfItsQP(t *testing.T) {
	for name, connect := range map[string]func(testing.TB) (client, server *end){
		"the id's own": connected, "given in ConnParam": connectedWithoutOwning,
	} {
		for range 10 {
			t.Run(name, func(t *testing.T) {
				client, server := connect(t)
				var racers sync.WaitGroup
				racers.Go(func() { assert.NoError(t, client.qp.Close()) })
				racers.Go(func() { _ = client.id.Disconnect() }) // It may find the connection gone.
				racers.Wait()
				server.expect(cmevents.EventDisconnected)
			})
		}
	}
}
