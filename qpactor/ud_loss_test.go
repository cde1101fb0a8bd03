package qpactor_test

import (
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// busyReceiver is an endpoint with default settings, whose first OnDatagram lasts until it is released.
type busyReceiver struct {
	*qpactor.Endpoint
	delivered atomic.Uint64
	release   func()
}

// burstAtBusyReceiver returns once count datagrams have left.
func burstAtBusyReceiver(t *testing.T, config loop.Config, count, size int) *busyReceiver {
	released := make(chan struct{})
	r := &busyReceiver{release: sync.OnceFunc(func() { close(released) })}
	r.Endpoint = rig.OpenEndpoint(t, udLoop(t, config), udConfig{}, udHandler{OnDatagram: func(*qpactor.Endpoint, qpactor.Datagram) {
		<-released
		r.delivered.Add(1)
	}})
	t.Cleanup(r.release)
	sender := rig.OpenEndpoint(t, udLoop(t, loop.Config{}), udConfig{RecvDepth: 8}, udHandler{})
	to, ctx, data := rig.PeerOf(t, sender, r.Endpoint), testenv.Context(t), make([]byte, size)
	for i := range count {
		require.NoError(t, sender.SendContext(ctx, to, data))
		if i == 0 || i == count-1 {
			require.NoError(t, sender.Flush(ctx))
		}
	}
	return r
}

// keptBySocket returns how many of a burst a net.UDPConn with a buffer of 4 MiB keeps for a reader that comes afterwards.
func keptBySocket(t *testing.T, count, size int) (kept int) {
	in, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer in.Close()
	require.NoError(t, in.SetReadBuffer(4<<20))
	data := make([]byte, size)
	for range count {
		_, err := in.WriteTo(data, in.LocalAddr())
		require.NoError(t, err)
	}
	raw, err := in.SyscallConn()
	require.NoError(t, err)
	require.NoError(t, raw.Read(func(fd uintptr) bool {
		for ; ; kept++ {
			if _, err := syscall.Read(int(fd), data); err != nil {
				return true
			}
		}
	}))
	return kept
}

func TestABusyHandlerLosesNoMoreOfABurstThanASocketWould(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("only the embedded provider has sockets")
	}
	const burst, size = 8000, 64
	kept := uint64(keptBySocket(t, burst, size))
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) {
		r := burstAtBusyReceiver(t, config, burst, size)
		// The embedded provider drops what has found no receive for 100 ms, unless it is asked not to.
		time.Sleep(250 * time.Millisecond)
		r.release()
		testenv.Eventually(t, func() bool { return r.delivered.Load()+r.Stats().Dropped == burst })
		assert.GreaterOrEqual(t, r.delivered.Load(), kept)
	})
}

func TestWhatASlowSubscriberLosesIsCounted(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("an RDMA device does not count what it drops")
	}
	const burst = 12_000
	rig.EachDispatch(t, func(t *testing.T, config loop.Config) {
		r := burstAtBusyReceiver(t, config, burst, 1000)
		r.release()
		testenv.Eventually(t, func() bool { return r.delivered.Load()+r.Stats().Dropped == burst }, "datagrams are lost and not counted")
		assert.Equal(t, r.Stats().Dropped, r.Loop().Stats().Dropped)
		if config.Inline {
			assert.NotZero(t, r.Stats().Dropped, "the burst should have overflowed the socket")
		}
	})
}

func TestADeviceKeepsABurstThatComesWhileTheLoopIsBusy(t *testing.T) {
	testenv.RequireGuest(t)
	const burst = 3000
	r := burstAtBusyReceiver(t, loop.Config{Inline: true}, burst, 1024)
	r.release()
	testenv.Eventually(t, func() bool { return r.delivered.Load() == burst })
}

func TestSilentPeersTakeNeitherTheRoomNorTheHandlesOfALiveOne(t *testing.T) {
	const silentPeers, each, highWater = 6, 40, 10_000
	l, stack := faultyUDLoop(t, faulty.Config{})
	got, ctx, data := newUDRecorder(), testenv.Context(t), make([]byte, 936)
	e := rig.OpenEndpoint(t, l, udConfig{HighWater: highWater, MaxHandles: silentPeers, RecvDepth: 8}, udHandler{})
	live := rig.PeerOf(t, e, rig.OpenEndpoint(t, l, udConfig{RecvDepth: 8}, got.Handler()))

	var calls atomic.Int32
	timedOut := make(chan struct{})
	timeOut := sync.OnceFunc(func() { close(timedOut) })
	defer timeOut()
	stack.SetHook(func(call faulty.Call) error {
		if call != faulty.NewAH || calls.Add(1) > silentPeers {
			return nil
		}
		<-timedOut
		return syscall.ETIMEDOUT
	})
	for range each {
		for i := range uint8(silentPeers) {
			silent := live
			silent.Path.HopLimit += 1 + i
			require.NoError(t, e.SendContext(ctx, silent, data))
		}
	}
	const kept = 4 * highWater / 1000
	testenv.Eventually(t, func() bool { return e.Stats().Queued == kept && calls.Load() == silentPeers }, "what waits for silent peers is not bounded")
	require.NoError(t, e.Send(live, []byte("alive")))
	assert.Equal(t, "alive", string(testenv.Receive(t, got.datagrams).Data))

	timeOut()

	assert.ErrorIs(t, e.Flush(ctx), syscall.EHOSTUNREACH)
	stats := e.Stats()
	assert.EqualValues(t, silentPeers*each, stats.Unsent)
	assert.Zero(t, stats.QueuedBytes)
	assert.Equal(t, 1, stats.Handles)
}
