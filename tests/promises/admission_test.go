package promises

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const admissionLimit = 4

// requireFull checks that a listener whose actors have all lost their QPs still refuses newcomers,
// and that it takes one once release has let their callbacks finish.
func requireFull(t *testing.T, server *faulty.Provider, dial func() error, release func()) {
	t.Helper()
	testenv.Eventually(t, func() bool { return server.Open()["QP"] == 0 }, "the server's QPs are destroyed")
	for range 10 {
		require.ErrorIs(t, dial(), cmevents.ErrRejected, "a dial while every place is held by an actor that has not had its OnClose")
	}
	release()
	testenv.Eventually(t, func() bool { return dial() == nil }, "a place comes free")
}

// abortingDial dials, and aborts what it gets.
func abortingDial(t *testing.T, l *loop.Loop, address string, config qpactor.Config) func() error {
	return func() error {
		c, err := qpactor.Dial(testenv.Context(t), l, address, config, qpactor.Handler{})
		if err == nil {
			c.Abort(nil)
		}
		return err
	}
}

// fillAndAbandon makes as many connections as the limit allows, and aborts each once the server has its message.
func fillAndAbandon(t *testing.T, l *loop.Loop, address string, config qpactor.Config, received func() uint64) {
	for i := range uint64(admissionLimit) {
		c := rig.Dial(t, l, address, config, qpactor.Handler{})
		require.NoError(t, c.Send([]byte("work")))
		testenv.Eventually(t, func() bool { return received() > i })
		c.Abort(nil)
	}
}

func TestAConnectionHoldsItsPlaceUntilItsOnCloseHasRun(t *testing.T) {
	for where, stuck := range map[string]func(*gate) qpactor.Handler{
		"OnOpen": func(g *gate) qpactor.Handler { return qpactor.Handler{OnOpen: func(*qpactor.Conn) { g.wait() }} },
		"OnMessage": func(g *gate) qpactor.Handler {
			return qpactor.Handler{OnMessage: func(*qpactor.Conn, qpactor.Message) { g.wait() }}
		},
		"OnClose": func(g *gate) qpactor.Handler {
			return qpactor.Handler{OnClose: func(*qpactor.Conn, error) { g.wait() }}
		},
	} {
		t.Run("stuck in "+where, func(t *testing.T) {
			eachProtocol(t, func(t *testing.T, config qpactor.Config) {
				stack, name := rig.Faulty(t, faulty.Config{})
				server, clients, g := rig.NewLoop(t, loop.Config{Provider: name}), rig.NewLoop(t, loop.Config{}), newGate(t)
				config.MaxConns = admissionLimit
				address := rig.Listen(t, server, config, stuck(g))
				fillAndAbandon(t, clients, address, config, func() uint64 { return server.Stats().MessagesReceived })
				requireFull(t, stack, abortingDial(t, clients, address, config), g.open)
			})
		})
	}
}

func TestAConnectionThatIsHandedToAnotherLoopHoldsOnePlace(t *testing.T) {
	eachProtocol(t, func(t *testing.T, config qpactor.Config) {
		stack, name := rig.Faulty(t, faulty.Config{})
		front, tenant := rig.NewLoop(t, loop.Config{Provider: name}), rig.NewLoop(t, loop.Config{Provider: name})
		clients, g := rig.NewLoop(t, loop.Config{}), newGate(t)
		config.MaxConns = admissionLimit
		address := rig.Listen(t, front, config, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
			_, err := r.AcceptWith(qpactor.AcceptOptions{Loop: tenant, Handler: &qpactor.Handler{OnClose: func(*qpactor.Conn, error) { g.wait() }}})
			assert.NoError(t, err)
		}})
		fillAndAbandon(t, clients, address, config, func() uint64 { return tenant.Stats().MessagesReceived })
		requireFull(t, stack, abortingDial(t, clients, address, config), g.open)
	})
}

func TestAPausedConnectionHoldsItsPlaceInAGroup(t *testing.T) {
	eachProtocol(t, func(t *testing.T, config qpactor.Config) {
		eachDispatch(t, func(t *testing.T, dispatch loop.Config) {
			var stack *faulty.Provider
			stack, dispatch.Provider = rig.Faulty(t, faulty.Config{})
			group, clients, paused := rig.NewGroup(t, 2, dispatch), rig.NewLoop(t, loop.Config{}), make(chan *qpactor.Conn, 64)
			config.MaxConns = admissionLimit
			ln, err := qpactor.ListenGroup(group, testenv.ListenAddr(), config, qpactor.Handler{OnOpen: func(c *qpactor.Conn) {
				c.Pause()
				paused <- c
			}})
			require.NoError(t, err)
			fillAndAbandon(t, clients, ln.Addr().String(), config, func() uint64 {
				return group.Loops()[0].Stats().MessagesReceived + group.Loops()[1].Stats().MessagesReceived
			})
			requireFull(t, stack, abortingDial(t, clients, ln.Addr().String(), config), func() {
				for range admissionLimit {
					testenv.Receive(t, paused).Resume()
				}
			})
		})
	})
}

func TestMaxConnsBoundsAClientThatSendsAndAbortsAgainAndAgain(t *testing.T) {
	eachProtocol(t, func(t *testing.T, config qpactor.Config) {
		server, clients := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})
		config.MaxConns, config.RecvDepth = admissionLimit, 32
		places := make(chan struct{}, 1<<12)
		address := rig.Listen(t, server, config, qpactor.Handler{
			OnOpen: func(*qpactor.Conn) {
				places <- struct{}{}
				assert.LessOrEqual(t, len(places), admissionLimit, "connections between OnOpen and OnClose")
			},
			OnMessage: func(*qpactor.Conn, qpactor.Message) { time.Sleep(time.Millisecond) },
			OnClose:   func(*qpactor.Conn, error) { <-places },
		})
		for admitted := 0; admitted < testenv.Scale(40, 12) && !t.Failed(); {
			c, err := qpactor.Dial(testenv.Context(t), clients, address, config, qpactor.Handler{})
			if err != nil {
				require.ErrorIs(t, err, cmevents.ErrRejected)
				time.Sleep(time.Millisecond)
				continue
			}
			admitted++
			want := server.Stats().MessagesReceived + 32
			for range 32 {
				require.NoError(t, c.Send(make([]byte, 1000)))
			}
			testenv.Eventually(t, func() bool { return server.Stats().MessagesReceived >= want })
			c.Abort(nil)
		}
	})
}

func TestARequestHoldsItsPlaceWhileOnRequestIsStuck(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]qpactor.Config{"MaxConns": {MaxConns: admissionLimit}, "MaxHalfOpen": {MaxHalfOpen: admissionLimit}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			eachProtocol(t, func(t *testing.T, config qpactor.Config) {
				stack, name := rig.Faulty(t, faulty.Config{})
				server, clients, g := rig.NewLoop(t, loop.Config{Provider: name}), rig.NewLoop(t, loop.Config{}), newGate(t)
				limit.Raw, limit.HandshakeTimeout = config.Raw, time.Duration(testenv.Scale(1500, 4000))*time.Millisecond
				address := rig.Listen(t, server, limit, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
					if len(g.entered) < admissionLimit {
						g.wait()
					}
					_, _ = r.Accept(nil) // The server has given up on the first ones.
				}})
				dial, results := abortingDial(t, clients, address, config), make(chan error, admissionLimit)
				for range admissionLimit {
					go func() { results <- dial() }()
				}
				for range admissionLimit {
					require.Error(t, testenv.Receive(t, results))
				}
				testenv.Eventually(t, func() bool { return len(g.entered) == admissionLimit })
				requireFull(t, stack, dial, g.open)
			})
		})
	}
}

func TestAnEndpointHoldsItsPlaceUntilItsOnCloseHasRun(t *testing.T) {
	for name, perRequest := range map[string]bool{"one for each request": true, "one for all": false} {
		for _, where := range []string{"OnDatagram", "OnClose"} {
			t.Run(name+"/stuck in "+where, func(t *testing.T) {
				stack, name := rig.Faulty(t, faulty.Config{})
				server, g := rig.NewLoop(t, loop.Config{Provider: name}), newGate(t)
				handler := qpactor.EndpointHandler{OnDatagram: func(e *qpactor.Endpoint, _ qpactor.Datagram) {
					e.Abort(nil)
					if where == "OnDatagram" {
						g.wait()
					}
				}}
				if where == "OnClose" {
					handler.OnClose = func(*qpactor.Endpoint, error) { g.wait() }
				}
				config := qpactor.EndpointConfig{PerRequest: perRequest, MaxEndpoints: admissionLimit, RecvDepth: 8}
				address := rig.ListenEndpoints(t, server, config, handler)
				client := rig.OpenEndpoint(t, rig.NewLoop(t, loop.Config{}), qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
				resolve := func(ctx context.Context) (qpactor.Peer, error) {
					peer, _, err := client.Resolve(ctx, address, nil)
					return peer, err
				}
				for range admissionLimit {
					peer, err := resolve(testenv.Context(t))
					require.NoError(t, err)
					require.NoError(t, client.Send(peer, []byte("work")))
					testenv.Receive(t, g.entered)
				}
				requireFull(t, stack, func() error {
					_, err := resolve(testenv.Context(t))
					return err
				}, g.open)
			})
		}
	}
}
