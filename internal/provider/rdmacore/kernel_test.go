//go:build cgo && linux

package rdmacore_test

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	p "github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/rdmacore"
)

func TestDescription(t *testing.T) {
	r := newRig(t)
	info, port := r.device.Info(), must(r.device.Port(1))
	for _, library := range rdmacore.Libraries() {
		require.FileExists(t, library.Path)
	}
	require.Contains(t, rdmacore.KernelDevices(), info.Name)
	require.Equal(t, info.Driver+"0", info.Name)
	require.False(t, rdmacore.LacksRC(info.Name))
	require.Equal(t, "eth0", port.Interface)
	require.Equal(t, r.addr, port.Addrs[0])
	require.Equal(t, "eth0", port.Addrs[len(port.Addrs)-1].Zone())
	require.NotEmpty(t, port.GIDs)
	require.GreaterOrEqual(t, port.MaxMTU, port.ActiveMTU)

	cq := keep(r, must(r.device.NewCQ(8, nil)))
	config := qpConfig(p.RC, cq, 1)
	config.Limits.Inline = info.MaxInline
	require.GreaterOrEqual(t, keep(r, must(keep(r, must(r.device.NewPD())).NewQP(config))).Limits().Inline, 64)
}

func TestEstablishedDepthsAreInTheReceiversView(t *testing.T) {
	client, server := newRig(t).connect()
	require.EqualValues(t, 2, client.established.Conn.ResponderResources)
	require.EqualValues(t, 4, client.established.Conn.InitiatorDepth)
	if conn := server.established.Conn; conn.ResponderResources != 0 { // only iWARP tells the acceptor
		require.EqualValues(t, 4, conn.ResponderResources)
		require.EqualValues(t, 2, conn.InitiatorDepth)
	}
}

func TestAChosenRNRTimerIsSetByTheTimeTheConnectionIsUp(t *testing.T) {
	r := newRig(t)
	if !r.device.Info().Capabilities.Has(p.CapWaitsForReceive) {
		t.Skip("the device has no RNR timer")
	}
	r.rnrTimer = 12
	client, server := r.connect()
	for e, issues := range map[*end]uint8{client: 4, server: 2} {
		attr := must(e.qp.Query())
		require.Equal(t, []uint8{12, issues, 6 - issues}, []uint8{attr.MinRNRTimer, attr.InitiatorDepth, attr.ResponderResources})
	}
	r.exchange(client, server, 3)
	require.NoError(t, client.id.Disconnect())
	require.Equal(t, p.StateError, must(client.qp.Query()).State)

	r.expect(server.channel, p.EventDisconnected)
	refused := r.dial(r.listen(server.channel, r.addr))
	require.NoError(t, keep(r, r.expect(server.channel, p.EventConnectRequest).ID).Reject(nil))
	r.expect(refused.channel, p.EventRejected)
	require.Equal(t, p.StateError, must(refused.qp.Query()).State)
}

func TestMemoryCanBeRegisteredWithRelaxedOrdering(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	server.mr = keep(r, must(server.pd.Register(server.mem, p.AccessLocalWrite|p.AccessRelaxedOrdering)))
	r.exchange(client, server, 3)
}

// On siw, one of these would be given the offset that it takes for "invalid".
func TestHundredsOfQueues(t *testing.T) {
	r := newRig(t)
	pd := keep(r, must(r.device.NewPD()))
	for range 320 {
		keep(r, must(pd.NewQP(qpConfig(p.RC, keep(r, must(r.device.NewCQ(4, nil))), 2))))
	}
}

func TestListLongerThanOneChain(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	r.exchange(client, server, 290)
}

func TestFailedListsDoNotStopLaterOnes(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	closed := must(client.pd.NewQP(qpConfig(p.RC, client.cq, 1)))
	require.NoError(t, closed.Close())
	depth := client.qp.Limits().RecvDepth

	var b p.Batch
	client.addRecvs(&b, 2*depth+1) // drivers round up to a power of two, and may not say so
	server.addRecvs(&b, 2)
	client.addSends(&b, 3)
	b.Sends[1].First = 1 << 31
	b.Lists = append(b.Lists,
		p.List{QP: closed, Count: 1}, p.List{Count: 1}, p.List{QP: client.qp, First: 2, Count: 2},
		p.List{QP: client.qp, First: 2, Count: 1})
	r.device.Post(&b)
	require.ErrorIs(t, b.Lists[0].Err, syscall.ENOMEM)
	require.GreaterOrEqual(t, int(b.Lists[0].Posted), depth)
	require.Less(t, b.Lists[0].Posted, b.Lists[0].Count)
	rest := b.Lists[1:]
	for i, want := range []struct {
		posted int
		err    error
	}{{2, nil}, {1, syscall.EINVAL}, {0, net.ErrClosed}, {0, syscall.EINVAL}, {0, syscall.EINVAL}, {1, nil}} {
		assert.ErrorIs(t, rest[i].Err, want.err, "list %d", i)
		assert.EqualValues(t, want.posted, rest[i].Posted, "list %d", i)
	}
	r.await(server.cq, 2, make([]p.Completion, 2))
}

func TestDataPathAllocatesNothing(t *testing.T) {
	r := newRig(t)
	client, server := r.connect()
	into := make([]p.Completion, 32)
	for _, pairs := range []int{1, 10} {
		var b p.Batch
		for range pairs {
			server.addRecvs(&b, 1)
			client.addSends(&b, 1)
		}
		// AllocsPerRun rounds down, which absorbs the pool misses that the race detector provokes.
		allocations := testing.AllocsPerRun(150, func() {
			must(0, server.cq.Arm())
			r.device.Post(&b)
			r.await(server.cq, pairs, into)
			r.await(client.cq, pairs, into)
			_, _, err := server.events.Next()
			must(0, err)
		})
		require.Zero(t, allocations, "%d lists", len(b.Lists))
	}
}

// untilClosed repeats each call on a goroutine of its own until it reports net.ErrClosed.
func untilClosed(calls ...func() error) (wait func()) {
	var started, finished sync.WaitGroup
	for _, call := range calls {
		started.Add(1)
		finished.Go(func() {
			_ = call()
			started.Done()
			for !errors.Is(call(), net.ErrClosed) {
				runtime.Gosched()
			}
		})
	}
	started.Wait()
	return finished.Wait
}

func fetch[T any](from source[T]) func() error {
	return func() error { _, _, err := from.Next(); return err }
}

func TestCloseRacesWithEveryUse(t *testing.T) {
	r := newRig(t)
	for range 5 {
		client, server := r.connect()
		async := must(r.device.NewAsyncQueue())
		post := func(add func(*p.Batch, int)) func() error {
			var b p.Batch
			add(&b, 1)
			return func() error { r.device.Post(&b); return b.Lists[0].Err }
		}
		into := make([]p.Completion, 8)
		wait := untilClosed(
			post(client.addSends), post(server.addRecvs), client.cq.Arm, client.id.NotifyEstablished,
			fetch(client.events), fetch(client.channel), fetch(async),
			func() error { _, err := client.cq.Poll(into); return err },
			func() error { _, err := client.qp.Query(); return err },
		)
		for _, parent := range []io.Closer{client.pd, client.cq, client.events, client.id, client.channel} {
			require.ErrorIs(t, parent.Close(), syscall.EBUSY)
		}
		client.close(r)
		server.close(r)
		require.NoError(t, errors.Join(client.channel.Close(), async.Close()))
		wait()
	}
}

func TestEventsSurviveMigrationBetweenBusyChannels(t *testing.T) {
	r := newRig(t)
	from, to := r.channel(), r.channel()
	events := make(chan p.Event, 1)
	read := func(channel p.EventChannel) func() error {
		return func() error {
			event, ok, err := channel.Next()
			if ok {
				events <- event
			}
			return err
		}
	}
	wait := untilClosed(read(from), read(to))
	for range 30 {
		id := must(from.NewID(p.SpaceTCP))
		require.NoError(t, id.ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(r.addr, 7471), patience))
		require.NoError(t, id.Migrate(to))
		select {
		case event := <-events:
			require.Equal(t, p.Event{Type: p.EventAddrResolved, ID: id}, event)
		case <-time.After(patience):
			t.Fatal("the event was lost")
		}
		require.NoError(t, id.Close())
	}
	require.NoError(t, errors.Join(from.Close(), to.Close()))
	wait()
}

func TestCallsThatWouldCrashWithoutADevice(t *testing.T) {
	r := newRig(t)
	id := keep(r, must(r.channel().NewID(p.SpaceTCP)))
	_, qpErr := id.NewQP(keep(r, must(r.device.NewPD())), p.QPConfig{Type: p.RC})
	for _, err := range []error{
		qpErr, id.ResolveRoute(patience), id.Connect(p.ConnParam{}), id.Accept(p.ConnParam{}), id.Establish(), id.Disconnect(),
	} {
		assert.ErrorIs(t, err, syscall.EINVAL)
	}
}

func TestJoinedQPIsBusyUntilItLeaves(t *testing.T) {
	r := newRig(t)
	if !r.device.Info().Capabilities.Has(p.CapMulticast) {
		t.Skip("the device has no multicast")
	}
	channel, group := r.channel(), netip.MustParseAddr("239.1.2.3")
	id := keep(r, must(channel.NewID(p.SpaceUDP)))
	require.NoError(t, id.Bind(netip.AddrPortFrom(r.addr, 0)))
	member := r.equip(channel, id, p.UD)
	require.NoError(t, id.Join(group, false))
	require.Equal(t, group, r.expect(channel, p.EventMulticastJoin).Group)
	require.ErrorIs(t, member.qp.Close(), syscall.EBUSY)
	require.NoError(t, id.Leave(group))
}

func TestEveryAsyncQueueGetsEveryEvent(t *testing.T) {
	r := newRig(t)
	if !r.device.Info().Capabilities.Has(p.CapLastWQEEvent) {
		t.Skip("the device raises no event for an errored QP")
	}
	queues := []p.AsyncQueue{keep(r, must(r.device.NewAsyncQueue())), keep(r, must(r.device.NewAsyncQueue()))}
	pd := keep(r, must(r.device.NewPD()))
	config := qpConfig(p.RC, keep(r, must(r.device.NewCQ(8, nil))), 2)
	config.SRQ = keep(r, must(pd.NewSRQ(4, 1)))
	qp := keep(r, must(pd.NewQP(config)))
	require.NoError(t, qp.Modify(p.QPAttr{State: p.StateInit, Port: 1}, p.AttrState|p.AttrPort|p.AttrPKeyIndex|p.AttrAccess))
	require.NoError(t, qp.Modify(p.QPAttr{State: p.StateError}, p.AttrState))
	for _, queue := range queues {
		require.Equal(t, p.AsyncEvent{Type: p.AsyncLastWQEReached, QP: qp}, next(r, queue))
	}
}
