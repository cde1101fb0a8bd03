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

const (
	// relayChunk is the most that a relay reads from a stream at a time.
	relayChunk = 64 << 10
	// mostCatchUp is how far a throttled stream may fall behind its rate and still make up for it.
	// So a late wake-up costs no throughput, but a pause does not earn a burst.
	mostCatchUp = 50 * time.Millisecond
)

// sharingDialer lets siw bind a port that one of its sockets has used. The kernel's connection
// manager picks ports without regard to TCP's, and would fail on one that is in TIME_WAIT.
var sharingDialer = net.Dialer{Control: func(_, _ string, socket syscall.RawConn) error {
	var err error
	failed := socket.Control(func(fd uintptr) {
		err = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1)
	})
	return errors.Join(failed, err)
}}

// Relay imitates the network in front of a listener. It forwards TCP streams, and can slow them
// down or silence them.
type Relay struct {
	// Addr is what to dial in place of the listener.
	Addr string

	listener net.Listener
	running  sync.WaitGroup
	// rate is the limit from Throttle, in bytes a second, or 0 for none.
	rate atomic.Int64
	// quota is how many more bytes SilenceAfter lets pass. It does not apply unless it is positive.
	quota atomic.Int64
	// silences counts the calls of Silence. A stream passes data only while this has the value that
	// it had when the stream began.
	silences atomic.Int64

	// gates has a lock for each stream, in the order in which they began. Hold takes it.
	mu    sync.Mutex
	gates []*sync.RWMutex
}

// CanRelay reports whether the device's traffic is TCP, as it is for siw and the embedded provider.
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

// StartRelay forwards to target until the caller closes the relay.
func StartRelay(target string) (*Relay, error) {
	listener, err := net.Listen("tcp", ListenAddr())
	if err != nil {
		return nil, err
	}
	r := &Relay{Addr: listener.Addr().String(), listener: listener}
	r.running.Go(func() { r.accept(target) })
	return r, nil
}

// accept connects each incoming stream to target. Once the listener is closed, it closes them all.
func (r *Relay) accept(target string) {
	var sockets []net.Conn
	for {
		near, err := r.listener.Accept()
		if err != nil {
			break
		}
		far, err := sharingDialer.Dial("tcp", target)
		if err != nil {
			_ = near.Close()
			continue
		}
		sockets = append(sockets, near, far)
		silencesAtStart := r.silences.Load()
		gate := new(sync.RWMutex)
		r.mu.Lock()
		r.gates = append(r.gates, gate)
		r.mu.Unlock()
		r.running.Go(func() { r.forward(near, far, gate, silencesAtStart) })
		r.running.Go(func() { r.forward(far, near, gate, silencesAtStart) })
	}
	for _, socket := range sockets {
		_ = socket.Close()
	}
}

// Close ends every stream, silent or not. A second call does nothing.
func (r *Relay) Close() {
	_ = r.listener.Close()
	r.running.Wait()
}

// SilenceAfter silences the streams once so many more bytes have passed, counted over all streams
// and both directions.
func (r *Relay) SilenceAfter(bytes int) { r.quota.Store(int64(bytes)) }

// Silence makes the present streams pass nothing more, not even their end. Later streams work.
func (r *Relay) Silence() { r.silences.Add(1) }

// Hold keeps back what one stream carries, its end too, until the caller releases it. Streams count
// from 0, in the order in which they began. release may be repeated.
func (r *Relay) Hold(stream int) (release func()) {
	r.mu.Lock()
	gate := r.gates[stream]
	r.mu.Unlock()
	gate.Lock()
	return sync.OnceFunc(gate.Unlock)
}

// Throttle limits each direction of each stream to so many bytes a second.
func (r *Relay) Throttle(rate int) { r.rate.Store(int64(rate)) }

// forward copies one direction of a stream, until the stream ends or is silenced.
func (r *Relay) forward(from, to net.Conn, gate *sync.RWMutex, silencesAtStart int64) {
	// Left to itself the kernel would queue megabytes here, which no link does.
	_ = from.(*net.TCPConn).SetReadBuffer(4 * relayChunk)
	buffer := make([]byte, relayChunk)
	var due time.Time
	for {
		n, err := from.Read(buffer)
		gate.RLock()
		gate.RUnlock() //nolint:staticcheck // The lock is taken only to wait while the stream is held.
		if r.silences.Load() != silencesAtStart {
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
			if earliest := time.Now().Add(-mostCatchUp); due.Before(earliest) {
				due = earliest
			}
			due = due.Add(time.Duration(n) * time.Second / time.Duration(rate))
			time.Sleep(time.Until(due))
		}
	}
}
