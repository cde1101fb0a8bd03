package qpactor_test

import (
	"encoding/binary"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// newLoop starts a loop that must have given everything back when the test ends.
func newLoop(t testing.TB, config loop.Config) *loop.Loop {
	t.Helper()
	l, err := loop.New(config)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = l.Close() // A test may leave connections that have to be aborted.
		receive(t, l.Done())
		stats := l.Stats()
		assert.Zero(t, stats.Conns)
		assert.Zero(t, stats.BuffersInUse)
		assert.Zero(t, stats.RegisteredBytes)
		assert.Zero(t, stats.ReassemblyBytes)
	})
	return l
}

func listen(t testing.TB, l *loop.Loop, config qpactor.Config, handler qpactor.Handler) string {
	t.Helper()
	ln, err := qpactor.Listen(l, testenv.ListenAddr(), config, handler)
	require.NoError(t, err)
	return ln.Addr().String()
}

func dial(t testing.TB, l *loop.Loop, address string, config qpactor.Config, handler qpactor.Handler) *qpactor.Conn {
	t.Helper()
	c, err := qpactor.Dial(testenv.Context(t), l, address, config, handler)
	require.NoError(t, err)
	return c
}

// connect returns both ends of an open connection.
func connect(t testing.TB, l *loop.Loop, config qpactor.Config, client, server qpactor.Handler) (dialled, accepted *qpactor.Conn) {
	t.Helper()
	opened := make(chan *qpactor.Conn, 1)
	server.OnOpen = func(c *qpactor.Conn) { opened <- c }
	dialled = dial(t, l, listen(t, l, config, server), config, client)
	return dialled, receive(t, opened)
}

func receive[T any](t testing.TB, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(testenv.Timeout()):
		require.FailNow(t, "nothing came in time")
		panic("unreachable")
	}
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, testenv.Timeout(), time.Millisecond)
}

func echo(c *qpactor.Conn, m qpactor.Message) {
	if err := c.Send(m.Data); err != nil {
		c.Abort(err)
	}
}

// recorder keeps what a connection's callbacks were given.
type recorder struct {
	messages chan []byte
	closed   chan error
}

func newRecorder() *recorder { return &recorder{make(chan []byte, 1<<12), make(chan error, 1<<12)} }

func (r *recorder) handler() qpactor.Handler {
	return qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { r.messages <- append([]byte{}, m.Data...) },
		OnClose:   func(_ *qpactor.Conn, err error) { r.closed <- err },
	}
}

func pattern(seed, size int) []byte {
	var key [32]byte
	binary.BigEndian.PutUint64(key[:], uint64(seed))
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data)
	return data
}

// eachMode runs test with both protocols and both dispatches.
func eachMode(t *testing.T, test func(t *testing.T, l *loop.Loop, config qpactor.Config)) {
	for _, mode := range []struct {
		name        string
		raw, inline bool
	}{{"managed", false, false}, {"raw", true, false}, {"managed inline", false, true}, {"raw inline", true, true}} {
		t.Run(mode.name, func(t *testing.T) {
			test(t, newLoop(t, loop.Config{Inline: mode.inline}), qpactor.Config{Raw: mode.raw})
		})
	}
}
