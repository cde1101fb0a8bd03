package rpc_test

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// sessionOf returns the server's end of the client's session.
func sessionOf(t testing.TB, client *rpc.Client, server *service) *rpc.Session {
	t.Helper()
	call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
	require.NoError(t, call.Reply(nil))
	require.NoError(t, testenv.Receive(t, result).err)
	return call.Session()
}

func presenting(credential string) rpc.ClientConfig {
	return rpc.ClientConfig{
		MaxBackoff: 20 * time.Millisecond,
		Credential: func(context.Context, rpc.Peer) ([]byte, error) { return []byte(credential), nil },
	}
}

type user struct{ name string }

func admitAllBut(unwanted string, runs *atomic.Int32) rpc.ServerConfig {
	return rpc.ServerConfig{Admit: func(session *rpc.Session, credential []byte) error {
		runs.Add(1)
		if string(credential) == unwanted {
			return &rpc.StatusError{Code: 7, Message: "not you"}
		}
		rpc.State[user](session).name = string(credential)
		return nil
	}}
}

func TestASessionIsAdmittedOnceAndKeepsItsValues(t *testing.T) {
	withAndWithoutRails(t, func(t *testing.T, rails rpc.ClientConfig) {
		var runs atomic.Int32
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, admitAllBut("", &runs))
		server.Handle(opOther, func(_ context.Context, call *rpc.Call) {
			_ = call.Reply([]byte(rpc.State[user](call.Session()).name))
		})
		for _, name := range []string{"first", string(testenv.Pattern(1, rpc.MaxCredential))} {
			config := presenting(name)
			config.Rails = rails.Rails
			client := connect(t, l, config, server.address)
			withBulkConn(t, client)
			for _, size := range []int{0, 100 << 10} {
				assert.Equal(t, name, string(must(client.Call(testenv.Context(t), opOther, make([]byte, size)))))
			}
			session := sessionOf(t, client, server)
			assert.Zero(t, *rpc.State[int](session))
			require.NoError(t, session.Context().Err())
			require.NoError(t, client.Close())
			testenv.Receive(t, session.Context().Done())
		}
		assert.EqualValues(t, 2, runs.Load())
		testenv.Eventually(t, func() bool { return server.Stats().Clients == 0 })
	})
}

func TestARefusedClientLearnsWhyWithoutWaiting(t *testing.T) {
	var runs atomic.Int32
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, admitAllBut("expired", &runs))
	for _, spread := range []bool{false, true} {
		var renewed atomic.Bool
		config := presenting("")
		config.Spread = spread
		config.Credential = func(context.Context, rpc.Peer) ([]byte, error) {
			if renewed.Load() {
				return []byte("fresh"), nil
			}
			return []byte("expired"), nil
		}
		client := connect(t, l, config, server.address, testenv.ClosedAddr(t).String())
		for range 2 {
			ctx := testenv.Context(t)
			_, err := client.Call(ctx, opEcho, nil)
			assertFailed(t, err, rpc.ErrRefused, false)
			require.ErrorIs(t, err, code(7))
			require.NoError(t, ctx.Err())
		}
		renewed.Store(true)
		testenv.Eventually(t, func() bool { return len(client.Peers()) == 1 })
		requireEcho(t, client, 1)
	}
	assert.EqualValues(t, 2, server.Stats().Calls)
	assert.Positive(t, server.Stats().RefusedSessions)
}

func TestOneServersRefusalFailsNoCallThatAnotherTakes(t *testing.T) {
	var runs atomic.Int32
	l := rig.NewLoop(t, loop.Config{})
	strict := serve(t, l, admitAllBut("", &runs))
	// This one is slow, so that the refusal comes first.
	lenient := serve(t, l, rpc.ServerConfig{Admit: func(*rpc.Session, []byte) error {
		before := runs.Load()
		testenv.Eventually(t, func() bool { return runs.Load() > 0 && (before > 0 || runs.Load() > 1) })
		return nil
	}})
	requireEcho(t, connect(t, l, rpc.ClientConfig{Spread: true}, strict.address, lenient.address), 1)
	requireEcho(t, connect(t, l, rpc.ClientConfig{}, strict.address, lenient.address), 1)
}

func TestAdmissionFailsClearly(t *testing.T) {
	failure := errors.New("the vault is sealed")
	for name, c := range map[string]struct {
		admit      func(*rpc.Session, []byte) error
		credential func(context.Context, rpc.Peer) ([]byte, error)
		want       error
	}{
		"a panic": {admit: func(*rpc.Session, []byte) error { panic("on purpose") }, want: code(rpc.CodePanic)},
		"no decision": {want: rpc.ErrRefused, admit: func(session *rpc.Session, _ []byte) error {
			<-session.Context().Done()
			assert.ErrorIs(t, context.Cause(session.Context()), os.ErrDeadlineExceeded)
			return nil
		}},
		"no credential": {credential: func(context.Context, rpc.Peer) ([]byte, error) { return nil, failure }, want: failure},
		"a long credential": {want: qpactor.ErrTooLarge, credential: func(context.Context, rpc.Peer) ([]byte, error) {
			return make([]byte, rpc.MaxCredential+1), nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			l := rig.NewLoop(t, loop.Config{})
			config := rpc.ServerConfig{Admit: c.admit, Logger: zap.NewNop()}
			config.Conn.HandshakeTimeout = time.Duration(testenv.Scale(300, 2000)) * time.Millisecond
			if c.admit == nil {
				config.Admit = func(*rpc.Session, []byte) error { return nil }
			}
			server := serve(t, l, config)
			client := connect(t, l, rpc.ClientConfig{Credential: c.credential}, server.address)
			testenv.Eventually(t, func() bool {
				_, err := client.Do(t.Context(), rpc.Request{Method: opEcho, FailFast: true})
				return errors.Is(err, c.want)
			})
			assert.Zero(t, server.Stats().Calls)
		})
	}
}

func TestNoHandlerRunsForAClientThatSkipsItsCredential(t *testing.T) {
	const busy, failure, notRun = 5, 4, 8
	l := rig.NewLoop(t, loop.Config{})
	decide := make(chan error)
	server := serve(t, l, rpc.ServerConfig{Admit: func(_ *rpc.Session, credential []byte) error {
		assert.Empty(t, credential)
		return <-decide
	}})
	// This client knows nothing of credentials, as that of the first release does not.
	conn, seen := byHand(t, l, server, "old")
	require.NoError(t, conn.Send(message(1, opEcho, 1, 0)))
	assert.EqualValues(t, busy, testenv.Receive(t, seen.Messages)[0])
	decide <- errors.New("no credential")
	testenv.Eventually(t, func() bool { return server.Stats().RefusedSessions == 1 })
	require.NoError(t, conn.Send(message(1, opEcho, 2, 0)))
	answer := testenv.Receive(t, seen.Messages)
	assert.Equal(t, []byte{failure, notRun}, answer[:2])
	assert.Equal(t, "no credential", string(answer[8:]))
	testenv.Eventually(t, func() bool { return server.Stats().Clients == 0 })
	assert.Zero(t, server.Stats().Calls)
}

// listening returns a config whose notices go to a channel, and whose sessions' ends to another.
func listening(config rpc.ClientConfig) (_ rpc.ClientConfig, notices chan []byte, ends chan error) {
	notices, ends = make(chan []byte), make(chan error, 16)
	config.OnNotice = func(_ rpc.Peer, notice []byte) { notices <- notice }
	config.OnSessionEnd = func(_ rpc.Peer, cause error) { ends <- cause }
	return config, notices, ends
}

func TestAServerCanEndASession(t *testing.T) {
	withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		config, notices, ends := listening(config)
		client := connect(t, l, config, server.address)
		over := make(chan struct{})
		defer close(over)
		calls := make(chan held, 1)
		server.Handle(opOther, func(ctx context.Context, call *rpc.Call) {
			calls <- held{call, ctx}
			<-over
		})
		result := start(testenv.Context(t), t, client, rpc.Request{Method: opOther})
		call := testenv.Receive(t, calls)
		session := call.Session()
		_, parked := hold(testenv.Context(t), t, client, server, rpc.Request{})

		require.NoError(t, session.Notify([]byte("last words")))
		session.End(code(9))
		session.End(code(10))
		require.ErrorIs(t, context.Cause(session.Context()), code(9))
		testenv.Receive(t, call.ctx.Done())
		require.ErrorIs(t, session.Notify(nil), code(9))
		err := testenv.Receive(t, result).err
		assertFailed(t, err, rpc.ErrSessionEnded, true)
		require.ErrorIs(t, err, code(9))
		assertFailed(t, testenv.Receive(t, parked).err, rpc.ErrSessionEnded, true)
		assert.Equal(t, "last words", string(testenv.Receive(t, notices)))
		require.ErrorIs(t, testenv.Receive(t, ends), code(9))
		assert.NotSame(t, session, sessionOf(t, client, server))
	})
}

func TestNoticesAreBoundedAndInOrderAndHoldUpNoCall(t *testing.T) {
	withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		config, notices, ends := listening(config)
		client := connect(t, l, config, server.address)
		session := sessionOf(t, client, server)
		require.ErrorIs(t, session.Notify(make([]byte, rpc.MaxNotice+1)), qpactor.ErrTooLarge)

		for size, fit := range map[int]int{4: 256, rpc.MaxNotice: 16} {
			numbered := func(i int) []byte { return binary.BigEndian.AppendUint32(make([]byte, size-4), uint32(i)) }
			for i := range fit {
				require.NoError(t, session.NotifyContext(testenv.Context(t), numbered(i)))
			}
			require.ErrorIs(t, session.Notify(numbered(fit)), qpactor.ErrWouldBlock)
			ended, cancel := context.WithCancel(t.Context())
			cancel()
			require.ErrorIs(t, session.NotifyContext(ended, numbered(fit)), context.Canceled)
			requireEcho(t, client, 1)

			go func() {
				for i := fit; i < 3*fit; i++ {
					assert.NoError(t, session.NotifyContext(testenv.Context(t), numbered(i)))
				}
			}()
			for i := range 3 * fit {
				require.Equal(t, numbered(i), testenv.Receive(t, notices))
			}
		}
		require.NoError(t, server.Shutdown(testenv.Context(t)))
		assert.NoError(t, testenv.Receive(t, ends))
	})
}

func TestNoNoticeIsDroppedSilently(t *testing.T) {
	client, server, l := pair(t, rpc.ServerConfig{})
	require.ErrorIs(t, sessionOf(t, client, server).Notify(nil), errors.ErrUnsupported)

	config, _, ends := listening(rpc.ClientConfig{Conn: qpactor.Config{MaxMessageSize: 64}})
	session := sessionOf(t, connect(t, l, config, server.address), server)
	require.NoError(t, session.Notify(make([]byte, 100)))
	require.Error(t, testenv.Receive(t, ends))
	assert.ErrorIs(t, context.Cause(session.Context()), qpactor.ErrTooLarge)
}

func TestAParkedHandlerLearnsOfAShutdown(t *testing.T) {
	withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		server.Handle(opOther, func(_ context.Context, call *rpc.Call) {
			<-call.Session().ShuttingDown()
			_ = call.Reply([]byte("ask elsewhere"))
		})
		client := connect(t, l, config, server.address)
		result := start(testenv.Context(t), t, client, rpc.Request{Method: opOther})
		testenv.Eventually(t, func() bool { return server.Stats().Calls == 1 })
		assert.Empty(t, result)
		require.NoError(t, server.Shutdown(testenv.Context(t)))
		assert.Equal(t, outcome{reply: []byte("ask elsewhere")}, testenv.Receive(t, result))
	})
}
