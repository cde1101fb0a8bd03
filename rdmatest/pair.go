package rdmatest

import (
	"context"
	"fmt"
	"testing"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Pair connects two handlers on a fabric of their own, and returns both ends once they are open.
// Callbacks can begin before it returns. The fabric is closed when the test ends. An error fails
// the test, so call Pair from the test's own goroutine.
func Pair(t testing.TB, config qpactor.Config, client, server qpactor.Handler) (dialled, accepted *qpactor.Conn) {
	t.Helper()
	f, err := New(Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := f.Close(); err != nil {
			t.Error(err)
		}
	})
	dialled, accepted, err = f.Pair(t.Context(), config, client, server)
	if err != nil {
		t.Fatal(err)
	}
	return dialled, accepted
}

// Pair connects two handlers on the fabric's loop, and returns both ends once they are open.
// Callbacks can begin before it returns.
func (f *Fabric) Pair(
	ctx context.Context, config qpactor.Config, client, server qpactor.Handler,
) (dialled, accepted *qpactor.Conn, err error) {
	watchedServer, firstAccept := watchFirstAccept(server)
	ln, err := qpactor.Listen(f.loop, f.ListenAddr(), config, watchedServer)
	if err != nil {
		return nil, nil, err
	}
	defer ln.Close()
	dialled, err = qpactor.Dial(ctx, f.loop, ln.Addr().String(), config, client)
	if err != nil {
		return nil, nil, err
	}
	select {
	case result := <-firstAccept:
		if result.conn != nil {
			return dialled, result.conn, nil
		}
		err = result.err
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	err = fmt.Errorf("the accepting end did not open: %w", err)
	dialled.Abort(err)
	return nil, nil, err
}

// acceptResult is an accepted connection that has opened, or else why it closed without opening.
type acceptResult struct {
	conn *qpactor.Conn
	err  error
}

// watchFirstAccept returns a handler that behaves as server does, and that also reports its first
// OnOpen or OnClose on the channel.
func watchFirstAccept(server qpactor.Handler) (qpactor.Handler, <-chan acceptResult) {
	first := make(chan acceptResult, 1)
	report := func(result acceptResult) {
		select {
		case first <- result:
		default:
		}
	}
	watched := server
	watched.OnOpen = func(c *qpactor.Conn) {
		report(acceptResult{conn: c})
		if server.OnOpen != nil {
			server.OnOpen(c)
		}
	}
	watched.OnClose = func(c *qpactor.Conn, err error) {
		report(acceptResult{err: err})
		if server.OnClose != nil {
			server.OnClose(c, err)
		}
	}
	return watched, first
}
