package promises

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// work is callbacks that keep coming until the actor refuses them, or the test ends.
type work struct {
	subject
	t       *testing.T
	senders sync.WaitGroup
	// owed counts the callbacks that were accepted, and so must run, and have not.
	owed, ran atomic.Int64
	closed    atomic.Bool
}

// run notes a callback, and reports whether it should ask for another.
func (w *work) run() bool {
	w.ran.Add(1)
	assert.False(w.t, w.closed.Load(), "a callback ran after OnClose")
	return w.t.Context().Err() == nil
}

// offer hands a callback to submit, which either refuses it or owes a call of it. The callback runs then.
func (w *work) offer(submit func(callback func()) error, then func()) error {
	w.owed.Add(1)
	err := submit(func() {
		w.owed.Add(-1)
		if w.run() {
			then()
		}
	})
	if err != nil {
		w.owed.Add(-1)
	}
	return err
}

func (w *work) renew(submit func(callback func()) error) {
	_ = w.offer(submit, func() { w.renew(submit) })
}

// flush asks for a flush, whose result calls callback.
func (w *work) flush(callback func()) error { return w.FlushFunc(func(error) { callback() }) }

// flood calls step from a goroutine for as long as that succeeds or would block.
func (w *work) flood(step func() error) {
	w.senders.Go(func() {
		for w.t.Context().Err() == nil && !w.closed.Load() {
			if err := step(); errors.Is(err, qpactor.ErrWouldBlock) {
				time.Sleep(time.Millisecond)
			} else if err != nil {
				assert.ErrorIs(w.t, err, net.ErrClosed)
				return
			}
		}
	})
}

// linger makes a callback slower than its source, so that the mailbox is never empty.
func linger() {
	for start := time.Now(); time.Since(start) < 5*time.Microsecond; {
	}
}

var endlessWork = map[string]func(w *work){
	"a func that hands itself to Do": func(w *work) { w.renew(w.Do) },
	"a result that flushes again":    func(w *work) { w.renew(w.flush) },
	"a result that falls back on Do": func(w *work) {
		w.renew(func(callback func()) error {
			if w.flush(callback) == nil {
				return nil
			}
			return w.Do(callback)
		})
	},
	"timers that start others": func(w *work) {
		var again func()
		again = func() {
			if w.run() {
				w.AfterFunc(0, again)
				time.Sleep(50 * time.Microsecond)
			}
		}
		for range 8 {
			w.AfterFunc(0, again)
		}
	},
	"timers that reset themselves": func(w *work) {
		assert.NoError(w.t, w.Do(func() {
			for range 8 {
				var timer *qpactor.Timer
				timer = w.AfterFunc(0, func() {
					if w.run() {
						timer.Reset(0)
						time.Sleep(50 * time.Microsecond)
					}
				})
			}
		}))
	},
	"a flood of funcs": func(w *work) { w.flood(func() error { return w.offer(w.Do, linger) }) },
}

type ending struct {
	end func(l *loop.Loop, s subject)
	// cause is what OnClose must get, unless any will do.
	cause    error
	anyCause bool
	// needsConnection is set if the subject has to hear of it from its peer.
	needsConnection bool
}

var endings = map[string]ending{
	"Abort": {end: func(_ *loop.Loop, s subject) { s.Abort(nil) }, cause: qpactor.ErrAborted},
	"Close": {end: func(_ *loop.Loop, s subject) { _ = s.Close() }},
	// A raw connection cannot tell an abort from a close.
	"the peer aborts": {end: func(_ *loop.Loop, s subject) { s.peer.Abort(nil) }, anyCause: true, needsConnection: true},
	"a shutdown":      {end: func(l *loop.Loop, _ subject) { l.BeginShutdown(context.Background()) }},
}

func requireEndsUnder(t *testing.T, l *loop.Loop, k kind, how ending, start func(w *work)) {
	w, closed := &work{t: t}, make(chan error, 2)
	t.Cleanup(w.senders.Wait)
	w.subject = k.open(t, l, callbacks{onData: func(lent) { w.run(); linger() }, onClose: func(err error) {
		w.closed.Store(true)
		closed <- err
	}})
	if _, connected := w.actor.(*qpactor.Conn); how.needsConnection && !connected {
		t.Skip("an endpoint is not told of its peers' ends")
	}
	start(w)
	testenv.Eventually(t, func() bool { return w.ran.Load() > 20 })
	how.end(l, w.subject)
	err := testenv.Receive(t, closed, "OnClose")
	if !how.anyCause {
		assert.ErrorIs(t, err, how.cause)
	}
	w.senders.Wait()
	assert.Zero(t, w.owed.Load(), "callbacks that were accepted and never ran")
	assert.ErrorIs(t, w.Do(func() {}), net.ErrClosed)
}

func TestOnCloseComesHoweverWorkKeepsArriving(t *testing.T) {
	for what, start := range endlessWork {
		for name, how := range endings {
			// The guest tries each ending with one kind of work.
			if testenv.InGuest() && what != "a func that hands itself to Do" {
				continue
			}
			t.Run(what+"/"+name, func(t *testing.T) {
				eachKind(t, func(t *testing.T, l *loop.Loop, k kind) { requireEndsUnder(t, l, k, how, start) })
			})
		}
	}
}

func TestOnCloseComesThoughEachReadStartsAnother(t *testing.T) {
	for _, k := range kinds[:2] {
		t.Run(k.name, func(t *testing.T) {
			eachDispatch(t, func(t *testing.T, config loop.Config) {
				l := rig.NewLoop(t, config)
				remote := rig.Expose(t, rig.MemoryOn(t, l), 64, qpactor.AllowRead).Remote()
				requireEndsUnder(t, l, k, endings["the peer aborts"], func(w *work) {
					c := w.actor.(*qpactor.Conn)
					dst := rig.ReadBuffer(t, c, 64)
					w.renew(func(callback func()) error { return c.ReadFunc(dst, remote, 0, func(error) { callback() }) })
				})
			})
		})
	}
}

func TestOnCloseComesThoughEachJoinStartsAnother(t *testing.T) {
	eachDispatch(t, func(t *testing.T, config loop.Config) {
		group := testenv.MulticastGroup()
		requireEndsUnder(t, rig.NewLoop(t, config), kinds[3], endings["Close"], func(w *work) {
			e := w.actor.(*mcast.Endpoint)
			w.renew(func(callback func()) error {
				return e.JoinFunc(group, mcast.JoinConfig{}, func(g *mcast.Group, err error) {
					if err == nil {
						g.Leave()
					}
					callback()
				})
			})
		})
	})
}

func TestOnCloseComesUnderAFloodOfDatagrams(t *testing.T) {
	for _, k := range kinds[2:] {
		t.Run(k.name, func(t *testing.T) {
			eachDispatch(t, func(t *testing.T, config loop.Config) {
				requireEndsUnder(t, rig.NewLoop(t, config), k, endings["Close"], func(w *work) {
					w.flood(func() error { return w.feed([]byte("more")) })
				})
			})
		})
	}
}

func TestALoopEndsThoughItsOwnFuncsAndTimersRenewThemselves(t *testing.T) {
	eachDispatch(t, func(t *testing.T, config loop.Config) {
		l, w := rig.NewLoop(t, config), &work{t: t}
		var again func()
		again = func() {
			if w.run() {
				l.AfterFunc(0, again)
			}
		}
		again()
		w.renew(l.Do)
		testenv.Eventually(t, func() bool { return w.ran.Load() > 20 })
		require.NoError(t, l.Shutdown(testenv.Context(t)))
		assert.Zero(t, w.owed.Load())
	})
}

// A flush carries nothing, so nothing is lost if one is still queued when the peer closes.
func TestAQueuedFlushDoesNotSpoilThePeersClose(t *testing.T) {
	peerCloses := ending{end: func(_ *loop.Loop, s subject) { _ = s.peer.Close() }}
	for _, k := range kinds[:2] {
		t.Run(k.name, func(t *testing.T) {
			eachDispatch(t, func(t *testing.T, config loop.Config) {
				l := rig.NewLoop(t, config)
				for range testenv.Scale(20, 4) {
					requireEndsUnder(t, l, k, peerCloses, func(w *work) {
						w.flood(func() error { return w.offer(w.flush, linger) })
					})
				}
			})
		})
	}
}
