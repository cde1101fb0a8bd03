//go:build cgo && linux

package rdmacore_test

import (
	"net/netip"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	p "github.com/rdmaloop/rdmaloop/internal/provider"
)

func (r *rig) awaitReadable(channel p.EventChannel) {
	r.Helper()
	require.Eventually(r, func() bool { return readable(channel.FD(), 0) }, patience, time.Millisecond, "the channel's waiters were not woken")
}

func TestAQueuedEventWakesTheChannelThatItsIDMovesTo(t *testing.T) {
	r := newRig(t)
	from, to := r.channel(), r.channel()
	id := keep(r, must(from.NewID(p.SpaceTCP)))
	require.NoError(t, id.ResolveAddr(netip.AddrPort{}, netip.AddrPortFrom(r.addr, 7471), patience))
	r.awaitReadable(from)
	require.NoError(t, id.Migrate(to))
	require.Same(t, id, r.expect(to, p.EventAddrResolved).ID)
}

func TestQueuedRequestsFollowAListenerThatMoves(t *testing.T) {
	r := newRig(t)
	from, to := r.channel(), r.channel()
	listener := r.listen(from, r.addr)
	client := r.dial(listener)
	r.awaitReadable(from)
	require.NoError(t, listener.Migrate(to))

	request := r.expect(to, p.EventConnectRequest)
	require.Same(t, listener, request.Listener)
	server := r.equip(to, keep(r, request.ID), p.RC)
	request.Conn.PrivateData = nil
	require.NoError(t, server.id.Accept(request.Conn))
	r.expect(client.channel, p.EventEstablished)
	r.expect(to, p.EventEstablished)
}

// pester ties the test to its thread, and keeps signalling that thread until the test ends.
func pester(t *testing.T) {
	t.Helper()
	runtime.LockOSThread()
	thread, stop := unix.Gettid(), make(chan struct{})
	var sender sync.WaitGroup
	sender.Go(func() {
		for {
			select {
			case <-stop:
				return
			default:
				_ = unix.Tgkill(os.Getpid(), thread, unix.SIGURG)
				_ = unix.Nanosleep(&unix.Timespec{Nsec: 300_000}, nil)
			}
		}
	})
	t.Cleanup(func() {
		close(stop)
		sender.Wait()
		runtime.UnlockOSThread()
	})
}

func TestSignalsDisturbNeitherDialsNorTheListener(t *testing.T) {
	r := newRig(t)
	channel := r.channel()
	listener := r.listen(channel, r.addr)
	pester(t)
	for range 40 {
		client, server := r.connectTo(channel, listener)
		r.exchange(client, server, 1)
		require.NoError(t, client.id.Disconnect())
		r.expect(channel, p.EventDisconnected)
		server.close(r)
		client.close(r)
	}
}
