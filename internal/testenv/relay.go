package testenv

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// relayChunk is the most that a relay holds of one stream, in each direction and in its socket.
const relayChunk = 64 << 10

// sharingDialer lets siw bind a port that one of its sockets has used. The kernel's connection
// manager picks ports without regard to TCP's, and would fail on one that is in TIME_WAIT.
var sharingDialer = net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
	var err error
	failed := socket.Control(func(fd uintptr) {
		err = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
	})
	return errors.Join(failed, err)
}}

// Relay stands for the link in front of a listener: it forwards TCP streams, slowly or not at all.
type Relay struct {
	// Addr is what to dial in place of the listener.
	Addr string

	listener net.Listener
	running  sync.WaitGroup
	// rate and quota are in bytes, and 0 while there is none.
	rate, quota, silences atomic.Int64
}

// CanRelay reports whether the device's traffic is TCP, as that of the embedded provider and of siw is.
func CanRelay(t testing.TB) bool { return Device(t).Info().Transport == verbs.TransportIWARP }

// NewRelay forwards to target until the test ends. It skips the test unless [CanRelay].
func NewRelay(t testing.TB, target string) *Relay {
	t.Helper()
	if !CanRelay(t) {
		t.Skip("only iWARP passes through a TCP relay")
	}
	r, err := StartRelay(target)
	require.NoError(t, err)
	t.Cleanup(r.Close)
	return r
}

// StartRelay is [NewRelay] for a caller that closes the relay itself.
func StartRelay(target string) (*Relay, error) {
	listener, err := net.Listen("tcp", ListenAddr())
	if err != nil {
		return nil, err
	}
	r := &Relay{Addr: listener.Addr().String(), listener: listener}
	r.running.Go(func() {
		var sockets []net.Conn
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far, err := sharingDialer.Dial("tcp", target)
			if err != nil {
				_ = near.Close()
				continue
			}
			sockets = append(sockets, near, far)
			born := r.silences.Load()
			r.running.Go(func() { r.forward(near, far, born) })
			r.running.Go(func() { r.forward(far, near, born) })
		}
		for _, socket := range sockets {
			_ = socket.Close()
		}
	})
	return r, nil
}

// Close ends every stream, silent or not. A second call does nothing.
func (r *Relay) Close() {
	_ = r.listener.Close()
	r.running.Wait()
}

// SilenceAfter is [Relay.Silence] once so many more bytes have passed, over all streams and both directions.
func (r *Relay) SilenceAfter(bytes int) { r.quota.Store(int64(bytes)) }

// Silence makes the streams so far pass nothing more, not even their end. Later ones work.
func (r *Relay) Silence() { r.silences.Add(1) }

// Throttle limits each direction of each stream to so many bytes a second.
func (r *Relay) Throttle(rate int) { r.rate.Store(int64(rate)) }

func (r *Relay) forward(from, to net.Conn, born int64) {
	// Left to itself the kernel would queue megabytes here, which no link does.
	_ = from.(*net.TCPConn).SetReadBuffer(4 * relayChunk)
	buffer := make([]byte, relayChunk)
	var due time.Time
	for {
		n, err := from.Read(buffer)
		if r.silences.Load() != born {
			return
		}
		if quota := r.quota.Load(); quota > 0 && r.quota.Add(-int64(n)) <= 0 {
			r.Silence()
			_, _ = to.Write(buffer[:min(int64(n), quota)])
			return
		}
		if err == nil {
			_, err = to.Write(buffer[:n])
		}
		if err != nil {
			_ = to.Close()
			return
		}
		if rate := r.rate.Load(); rate > 0 {
			// A late wake-up is made good, but a pause earns no burst.
			if earliest := time.Now().Add(-50 * time.Millisecond); due.Before(earliest) {
				due = earliest
			}
			due = due.Add(time.Duration(n) * time.Second / time.Duration(rate))
			time.Sleep(time.Until(due))
		}
	}
}
