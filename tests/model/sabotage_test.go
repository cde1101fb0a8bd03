package model

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// sabotage stands between the library and the checker, and makes the library seem to break a promise.
// The zero value changes nothing.
type sabotage struct {
	breaks promise
	// big is the lock of a library that runs one handler at a time.
	big sync.Mutex
}

func (s *sabotage) wrap(h qpactor.Handler) qpactor.Handler {
	honest := h
	switch s.breaks {
	case bracketed:
		h.OnClose = func(c *qpactor.Conn, err error) {
			honest.OnClose(c, err)
			honest.OnClose(c, err)
		}
	case intact:
		h.OnMessage = func(c *qpactor.Conn, m qpactor.Message) {
			if order(m.Data[0]) != retain {
				honest.OnMessage(c, m)
			}
		}
	case isolated:
		h.OnMessage = func(c *qpactor.Conn, m qpactor.Message) {
			s.big.Lock()
			defer s.big.Unlock()
			honest.OnMessage(c, m)
		}
	case returned:
		h.OnOpen = func(c *qpactor.Conn) {
			_, _ = c.Memory().NewBuffer(1)
			honest.OnOpen(c)
		}
	default:
	}
	return h
}

func (s *sabotage) alter(config qpactor.Config) qpactor.Config {
	if s.breaks == bounded {
		config.HighWater = 1 << 28
	}
	return config
}

func (s *sabotage) result(done func(error)) func(error) {
	if s.breaks == answered {
		return func(error) {}
	}
	return done
}

func (s *sabotage) read(ctx context.Context, c *qpactor.Conn, dst qpactor.Buffer, src qpactor.Remote) error {
	if s.breaks != live {
		return c.Read(ctx, dst, src, 0)
	}
	// This result needs the very actor that waits for it.
	ctx, done := context.WithCancelCause(ctx)
	defer done(nil)
	if err := c.ReadFunc(dst, src, 0, done); err != nil {
		return err
	}
	<-ctx.Done()
	return context.Cause(ctx)
}

// exercise does a little of everything on a new connection.
func exercise(w *world) {
	p := w.dial(defaultConfig(), true)
	require.NoError(w.t, p.err)
	p.client.send(retain, 2000, pooled)
	p.client.send(answer, long, pooled)
	p.server.send(keep, headerSize)
	p.client.read(0, regionSize)
	p.server.flush()
	p.server.do()
	p.client.makePeerRead()
	p.server.pause()
	p.client.flood(keep, long)
	p.client.blockPeer(func() {
		if w.sabotage.breaks == serial {
			p.server.handler().OnWritable(nil)
		}
		w.dial(defaultConfig(), false).client.roundTrip(isolated)
	})
}

func TestTheCheckerCatchesEachBrokenPromise(t *testing.T) {
	for _, p := range []promise{serial, bracketed, isolated, bounded, answered, live, intact, returned} {
		t.Run(string(p), func(t *testing.T) {
			w := newWorld(t, loop.Config{}, faulty.Config{}, faulty.Config{})
			w.sabotage.breaks = p
			exercise(w)
			w.finish()
			assert.Contains(t, w.broken(), p)
		})
	}
	t.Run("none", func(t *testing.T) {
		w := newWorld(t, loop.Config{}, faulty.Config{}, faulty.Config{})
		exercise(w)
		w.conclude()
	})
}
