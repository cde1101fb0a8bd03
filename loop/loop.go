// Package loop is the reactor: one goroutine and one epoll set over the
// connection manager's channel, the completion channels, the devices'
// asynchronous events and descriptors of your own. It fetches, acknowledges and
// routes events, and owns the workers on which callbacks run.
//
// A program makes one [Loop], or a [Group] to use several cores, and hands it
// to packages qpactor, mcast and rdmanet. Any goroutine may call any method.
package loop

import (
	"context"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// closeTimeout is how long Close lets connections drain.
const closeTimeout = 5 * time.Second

// ErrClosed is the error of a loop whose shutdown has begun, and part of the
// cause with which that aborts connections. It unwraps to [net.ErrClosed].
var ErrClosed = reactor.ErrClosed

type reactorHandle = handle.Of[*reactor.Reactor]

// Loop is one reactor with its workers, and the queues and buffers that its
// connections share on each device.
type Loop struct {
	reactorHandle
	r     *reactor.Reactor
	tasks *tasks
}

var fallbackWarning sync.Once

// New starts a loop. End it with [Loop.Shutdown] or [Loop.Close].
func New(config Config) (*Loop, error) {
	options, err := config.options()
	if err != nil {
		return nil, fmt.Errorf("start loop: %w", err)
	}
	r, err := reactor.New(options)
	if err != nil {
		return nil, fmt.Errorf("start loop: %w", err)
	}
	if options.Provider.Fallback() && config.Logger != nil {
		fallbackWarning.Do(func() {
			r.Log.Warn("using the embedded provider, which runs over TCP and UDP; choose it in Config or RDMALOOP_PROVIDER to silence this",
				zap.String("reason", options.Provider.Reason()))
		})
	}
	return &Loop{handle.To(r), r, newTasks(r)}, nil
}

// Provider returns the RDMA stack that the loop runs on, which can say why it was chosen.
func (l *Loop) Provider() *verbs.Provider { return l.r.Provider }

// NewChannel adds a second CM channel to the loop's epoll set. A connection
// whose id is migrated to it carries on as before. The loop reads the channel,
// and closes it in the end.
func (l *Loop) NewChannel() (*cmevents.Channel, error) { return l.r.NewChannel() }

// BeginShutdown is [Loop.Shutdown] without the wait, and so may be called from
// a callback. [Loop.Done] tells when it is over. The shutdown goes on using
// ctx, so cancelling it, as a deferred cancel would, aborts what is left.
func (l *Loop) BeginShutdown(ctx context.Context) { l.r.BeginShutdown(ctx) }

// Shutdown stops accepting and dialling, closes every connection and endpoint
// gracefully, aborts those left when ctx ends, and releases everything once
// their last callbacks have run.
//
// If it had to abort any, the error wraps ctx's. If a callback is then still
// stuck, Shutdown gives up after some 3 seconds without progress, and the loop
// ends when the callback does. An MR of your own that is still open on the loop's
// protection domain keeps that open, and gives syscall.EBUSY. It may be called more than once.
//
// A callback that called it would wait for itself: use [Loop.BeginShutdown] there.
func (l *Loop) Shutdown(ctx context.Context) error {
	l.r.BeginShutdown(ctx)
	if err := l.r.MayWait(); err != nil {
		return fmt.Errorf("shut down loop: begun, but %w", err)
	}
	return l.r.Wait(ctx)
}

// MayWait is for code that blocks until a callback of the loop has done something. Call it just before
// blocking, from any goroutine. It returns an error in an inline callback of any loop, where such a wait
// would never end. In any other callback it lets the loop go on without the caller.
func (l *Loop) MayWait() error { return l.r.MayWait() }

// SendNow is for a callback that has sent, and has more work to do. Under load a callback's sends leave together with those of the
// callbacks around it. After SendNow they have left, as far as their peers have room. Elsewhere it does nothing, since sends leave by themselves.
func (l *Loop) SendNow() { l.r.SendNow() }

// Close is [Loop.Shutdown] with a deadline of 5 seconds.
func (l *Loop) Close() error { return closeWith(l.Shutdown) }

func closeWith(shutdown func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	return shutdown(ctx)
}

// Done returns a channel that is closed when the loop has shut down and released everything.
func (l *Loop) Done() <-chan struct{} { return l.r.Done() }

// Closing returns a channel that is closed when a shutdown begins, before it closes any connection.
func (l *Loop) Closing() <-chan struct{} { return l.r.ShutdownBegun() }
