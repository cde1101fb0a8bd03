package promises

import (
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestAnAbortIsNotReplacedByTheIdleLimit(t *testing.T) {
	const idle = 20 * time.Millisecond
	for _, k := range []kind{
		{"managed", func(t *testing.T, l *loop.Loop, on callbacks) subject {
			return openConn(t, l, qpactor.Config{IdleTimeout: idle}, on)
		}},
		{"raw", func(t *testing.T, l *loop.Loop, on callbacks) subject {
			return openConn(t, l, qpactor.Config{Raw: true, IdleTimeout: idle}, on)
		}},
		{"UD", func(t *testing.T, l *loop.Loop, on callbacks) subject {
			return openEndpoint(t, l, qpactor.EndpointConfig{IdleTimeout: idle, RecvDepth: 8}, on)
		}},
	} {
		t.Run(k.name, func(t *testing.T) {
			stack, name := rig.Faulty(t, faulty.Config{})
			l := rig.NewLoop(t, loop.Config{Provider: name})
			// A device that is slow to post keeps the reactor from acting on an abort before it next looks at the clocks.
			stack.SetHook(func(call faulty.Call) error {
				if call == faulty.PostSend {
					time.Sleep(idle / 10)
				}
				return nil
			})
			stop := keepEchoing(t, l, l, qpactor.Config{}, []byte("busy"))
			defer stop()

			var races sync.WaitGroup
			defer races.Wait()
			tries := testenv.Scale(40, 10)
			for i := range tries {
				closed := make(chan error, 1)
				s := k.open(t, l, callbacks{onData: func(lent) {}, onClose: func(err error) { closed <- err }})
				races.Go(func() {
					time.Sleep(2 * idle * time.Duration(i) / time.Duration(tries))
					s.Abort(nil)
					// A refused send names the cause that came first.
					first := qpactor.ErrIdle
					if errors.Is(s.send(nil), qpactor.ErrAborted) {
						first = qpactor.ErrAborted
					}
					assert.ErrorIs(t, testenv.Receive(t, closed), first)
				})
			}
		})
	}
}

func TestAnOverrunOfABusyHandlerIsNotBlamedOnAReset(t *testing.T) {
	if testenv.Device(t).Info().Capabilities.Has(verbs.CapWaitsForReceive) {
		t.Skip("this device holds a fast sender back")
	}
	server, clients := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
	config, ends := qpactor.Config{Raw: true, RecvDepth: 4}, rig.NewRecorder()
	address := rig.Listen(t, server, config, qpactor.Handler{OnClose: ends.Handler().OnClose, OnMessage: func(*qpactor.Conn, qpactor.Message) {
		time.Sleep(100 * time.Microsecond)
	}})
	for range 20 {
		c, ctx := rig.Dial(t, clients, address, config, qpactor.Handler{}), testenv.Context(t)
		for c.SendContext(ctx, []byte("faster than the handler")) == nil {
		}
		require.ErrorContains(t, testenv.Receive(t, ends.Closed), "receive overrun")
	}
}
