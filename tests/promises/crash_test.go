package promises

import (
	"errors"
	"reflect"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// crasher is a loop on which one actor after another crashes, beside a connection that must carry on.
type crasher struct {
	*loop.Loop
	stack *faulty.Provider
	// where names the callback that crashes.
	where string
	crash func()
	// closed gets the cause of the actor that crashed.
	closed chan error
}

// at returns a func that crashes if that is the place to.
func (c *crasher) at(where string) func() {
	if c.where == where {
		return c.crash
	}
	return func() {}
}

// arm makes the handler's callback of the chosen name crash, after whatever it did before.
func (c *crasher) arm(handler any) {
	field := reflect.ValueOf(handler).Elem().FieldByName(c.where)
	if !field.IsValid() {
		return
	}
	before := reflect.ValueOf(field.Interface())
	field.Set(reflect.MakeFunc(field.Type(), func(args []reflect.Value) []reflect.Value {
		if !before.IsNil() {
			before.Call(args)
		}
		c.crash()
		return nil
	}))
}

// onClose crashes too, which must harm nothing.
func (c *crasher) onClose(err error) {
	c.closed <- err
	c.crash()
}

// provokeTasks asks for the callbacks that every kind of actor has. An actor that has crashed refuses.
func (c *crasher) provokeTasks(a actor, send func([]byte) error) {
	_ = a.Do(c.at("Do"))
	a.AfterFunc(0, c.at("a timer"))
	result := c.at("a result")
	_ = a.FlushFunc(func(error) { result() })
	if c.where == "OnWritable" {
		_ = a.Do(func() {
			for send(make([]byte, 200)) == nil {
			}
		})
	}
	c.stack.MigratePaths()
}

// callbacksOf lists a handler's fields, so that a new callback is tried as soon as it exists.
func callbacksOf[Handler any](others ...string) []string {
	names := append([]string{"Do", "a timer", "a result"}, others...)
	for field := range reflect.TypeFor[Handler]().Fields() {
		if field.Name != "OnClose" {
			names = append(names, field.Name)
		}
	}
	return names
}

// requireCrashesAreIsolated has provoke make an actor for each place, and bring about all its callbacks.
func requireCrashesAreIsolated(t *testing.T, places []string, provoke func(t *testing.T, c *crasher)) {
	eachDispatch(t, func(t *testing.T, config loop.Config) {
		core, logs := observer.New(zap.ErrorLevel)
		var stack *faulty.Provider
		stack, config.Provider = rig.Faulty(t, faulty.Config{})
		config.Logger = zap.New(core)
		l, replies := rig.NewLoop(t, config), rig.NewRecorder()
		logged := func() int { return logs.FilterMessageSnippet("panicked").Len() }
		bystander, _ := rig.Connect(t, l, qpactor.Config{}, replies.Handler(), qpactor.Handler{OnMessage: rig.Echo})
		for how, crash := range map[string]func(){"panic": func() { panic("boom") }, "Goexit": func() { runtime.Goexit() }} {
			for _, where := range places {
				t.Run(how+" in "+where, func(t *testing.T) {
					c, before := &crasher{l, stack, where, crash, make(chan error, 2)}, logged()
					provoke(t, c)
					var cause *qpactor.PanicError
					require.ErrorAs(t, testenv.Receive(t, c.closed, "OnClose"), &cause)
					assert.Contains(t, string(cause.Stack), "crash_test.go", "the stack shows the callback")
					testenv.Eventually(t, func() bool { return logged() >= before+2 }, "both crashes are logged")
					require.NoError(t, bystander.Send(nil))
					testenv.Receive(t, replies.Messages)
					assert.Empty(t, c.closed)
				})
			}
		}
		testenv.Eventually(t, func() bool { s := l.Stats(); return s.Conns == 2 && s.Endpoints == 0 })
		testenv.Eventually(t, func() bool { return l.Stats().Panics == uint64(logged()) }, "each crash is counted")
	})
}

func TestACrashInAnyCallbackEndsOnlyItsConnection(t *testing.T) {
	eachProtocol(t, func(t *testing.T, config qpactor.Config) {
		config.HighWater, config.RecvSize = 128, 256
		requireCrashesAreIsolated(t, callbacksOf[qpactor.Handler](), func(t *testing.T, c *crasher) {
			if config.Raw && (c.where == "OnEOF" || c.where == "OnLargeMessage") {
				t.Skip("only the managed protocol has it")
			}
			if c.where == "OnWriteImmediate" {
				testenv.Require(t, verbs.CapWriteImmediate)
			}
			handler := qpactor.Handler{
				OnRequest: func(r *qpactor.Request) { _, _ = r.Accept(nil) },
				OnOpen:    func(conn *qpactor.Conn) { c.provokeTasks(conn, conn.Send) },
				OnClose:   func(_ *qpactor.Conn, err error) { c.onClose(err) },
			}
			c.arm(&handler)
			// The crash can come soon enough to fail the dial, or any of what follows.
			client, err := qpactor.Dial(testenv.Context(t), c.Loop, rig.Listen(t, c.Loop, config, handler), config, qpactor.Handler{})
			if err != nil {
				return
			}
			_ = client.Send([]byte("hello"))
			switch c.where {
			case "OnLargeMessage":
				require.NoError(t, client.SendContext(testenv.Context(t), make([]byte, 100_000)))
			case "OnEOF":
				require.NoError(t, client.CloseWrite())
			case "OnWriteImmediate":
				region := rig.Expose(t, client.Memory(), 8, qpactor.AllowWrite)
				require.NoError(t, client.WriteImmediateFunc(region.Remote(), 0, rig.ReadBuffer(t, client, 8), 1, func(error) {}))
			}
		})
	})
}

// unreachable is a peer to which no path can be made.
func unreachable(peer qpactor.Peer) qpactor.Peer {
	peer.Path.Global = false
	return peer
}

func TestACrashInAnyCallbackEndsOnlyItsEndpoint(t *testing.T) {
	testenv.Require(t, verbs.CapUD)
	config := qpactor.EndpointConfig{HighWater: 128, RecvDepth: 8, PerRequest: true}
	requireCrashesAreIsolated(t, callbacksOf[qpactor.EndpointHandler](), func(t *testing.T, c *crasher) {
		handler := qpactor.EndpointHandler{
			OnRequest: func(r *qpactor.EndpointRequest) { _, _ = r.Accept(nil) },
			OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
				_ = e.Send(unreachable(d.From), nil)
				c.provokeTasks(e, func(data []byte) error { return e.Send(d.From, data) })
			},
			OnClose: func(_ *qpactor.Endpoint, err error) { c.onClose(err) },
		}
		c.arm(&handler)
		address := rig.ListenEndpoints(t, c.Loop, config, handler)
		if client, err := qpactor.DialEndpoint(testenv.Context(t), c.Loop, address, config, qpactor.EndpointHandler{}); err == nil {
			require.NoError(t, errors.Join(client.Send(client.Peer(), nil), client.Close()))
		}
	})
}

func TestACrashInAnyCallbackEndsOnlyItsMulticastEndpoint(t *testing.T) {
	testenv.Require(t, verbs.CapMulticast)
	config := mcast.Config{HighWater: 128, RecvDepth: 8, RejoinDelay: time.Millisecond}
	requireCrashesAreIsolated(t, callbacksOf[mcast.Handler]("the result of a join"), func(t *testing.T, c *crasher) {
		handler := mcast.Handler{
			// The endpoint hears itself, which tells it its own address.
			OnDatagram: func(e *mcast.Endpoint, d mcast.Datagram) {
				if len(d.Data) > 0 {
					return
				}
				c.provokeTasks(e, d.Group.Publish)
				switch c.where {
				case "OnUnicast":
					assert.NoError(t, e.Send(d.From, nil))
				case "OnSendError":
					assert.NoError(t, e.Send(unreachable(d.From), nil))
				case "OnGroupError", "OnRejoin":
					go c.stack.DropGroup(d.Group.Addr())
				}
			},
			OnClose: func(_ *mcast.Endpoint, err error) { c.onClose(err) },
		}
		c.arm(&handler)
		_ = rig.OpenMulticast(t, c.Loop, config, handler).JoinFunc(testenv.MulticastGroup(), mcast.JoinConfig{}, func(g *mcast.Group, err error) {
			c.at("the result of a join")()
			if err == nil {
				_ = g.Publish(nil)
			}
		})
	})
}
