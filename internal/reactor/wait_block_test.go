package reactor

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

// blockedWaiter returns once a waiter blocks on r, with time to spare. Its channel is closed when that waiter has left.
func blockedWaiter(t *testing.T, r *Reactor) <-chan struct{} {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	r.Post(func() { r.waiters.spin.limit, r.waiters.block.limit = 0, time.Hour })
	turns(t, r)
	left, seen := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(left)
		for ; t.Context().Err() == nil; runtime.Gosched() {
			select {
			case <-seen:
				return
			default:
			}
			sent := make(chan struct{})
			r.MarkForPush(&Dirty{Flusher: flusher(func() { close(sent) })})
			r.Push()
			<-sent
			r.Await(nil, func() bool { return false })
		}
	}()
	testenv.Eventually(t, r.waiterBlocked.Load)
	close(seen)
	return left
}

func TestAnyOtherWorkWakesABlockedWaiter(t *testing.T) {
	for name, give := range map[string]func(t *testing.T, r *Reactor, done func()){
		"a post": func(_ *testing.T, r *Reactor, done func()) { r.Post(done) },
		"a send": func(_ *testing.T, r *Reactor, done func()) {
			r.MarkForPush(&Dirty{Flusher: flusher(done)})
			r.Push()
		},
		"a descriptor": func(t *testing.T, r *Reactor, done func()) {
			event, err := sys.NewEventFD()
			require.NoError(t, err)
			source, err := r.Watch(int(event), sys.Readable|sys.OneShot, func(sys.Readiness) { done() })
			require.NoError(t, err)
			t.Cleanup(func() {
				source.Remove()
				require.NoError(t, event.Close())
			})
			event.Raise()
		},
	} {
		t.Run(name, func(t *testing.T) {
			r, done := newReactor(t, 1), make(chan struct{})
			left := blockedWaiter(t, r)
			give(t, r, func() { close(done) })
			testenv.Receive(t, done)
			testenv.Receive(t, left)
		})
	}
}
