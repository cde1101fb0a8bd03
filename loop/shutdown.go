package loop

import (
	"context"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/reactor"
)

// closeTimeout is how long Close lets connections drain.
const closeTimeout = 5 * time.Second

// ErrClosed is the error of a loop whose shutdown has begun. It is also part of the cause with
// which a shutdown aborts connections. It unwraps to [net.ErrClosed].
var ErrClosed = reactor.ErrClosed

// Close shuts the loop down, and gives its connections 5 seconds to end gracefully. [Loop.Shutdown]
// says what that involves, and which errors it can give.
func (l *Loop) Close() error { return withCloseTimeout(l.Shutdown) }

func withCloseTimeout(shutdown func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), closeTimeout)
	defer cancel()
	return shutdown(ctx)
}

// Shutdown stops accepting and dialling, and closes every connection and endpoint gracefully. It
// aborts any that are still open when ctx ends. Once their last callbacks have run, it releases
// everything and returns. It may be called more than once.
//
// Shutdown returns an error in these cases:
//
//   - It had to abort a connection or an endpoint. The error wraps ctx's error.
//   - A callback is still stuck after ctx has ended. Shutdown gives up after some 3 seconds without
//     progress, and the loop ends when the callback returns.
//   - An MR of your own is still open on the loop's protection domain, and so keeps that domain
//     open. The error matches syscall.EBUSY.
//
// A callback that called Shutdown would wait for itself. Use [Loop.BeginShutdown] there.
func (l *Loop) Shutdown(ctx context.Context) error {
	l.reactor.BeginShutdown(ctx)
	if err := l.reactor.MayWait(); err != nil {
		return fmt.Errorf("shut down loop: begun, but %w", err)
	}
	return l.reactor.Wait(ctx)
}

// BeginShutdown begins the shutdown that [Loop.Shutdown] describes, and returns at once, so a
// callback may call it. [Loop.Done] tells when the shutdown is over.
//
// The shutdown goes on using ctx after BeginShutdown has returned, and aborts the connections that
// are left when ctx ends. So do not defer the cancel func of ctx, which would abort them all as
// soon as the caller returns. To set a time limit, cancel only once the loop is done:
//
//	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
//	l.BeginShutdown(ctx)
//	go func() {
//		<-l.Done()
//		cancel()
//	}()
//
// With context.Background the shutdown has no time limit. A later call with another context can add
// a limit.
func (l *Loop) BeginShutdown(ctx context.Context) { l.reactor.BeginShutdown(ctx) }

// Closing returns a channel that is closed when a shutdown begins, before any connection is closed.
func (l *Loop) Closing() <-chan struct{} { return l.reactor.ShutdownBegun() }

// Done returns a channel that is closed when the loop has shut down and released everything.
func (l *Loop) Done() <-chan struct{} { return l.reactor.Done() }
