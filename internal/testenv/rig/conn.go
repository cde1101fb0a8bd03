package rig

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Listen listens on a free port, and returns the address to dial.
func Listen(t testing.TB, l *loop.Loop, config qpactor.Config, handler qpactor.Handler) string {
	t.Helper()
	ln, err := qpactor.Listen(l, testenv.ListenAddr(), config, handler)
	require.NoError(t, err)
	return ln.Addr().String()
}

// Dial connects to address.
func Dial(t testing.TB, l *loop.Loop, address string, config qpactor.Config, handler qpactor.Handler) *qpactor.Conn {
	t.Helper()
	c, err := qpactor.Dial(testenv.Context(t), l, address, config, handler)
	require.NoError(t, err)
	return c
}

// Connect returns both ends of an open connection. It replaces the server's OnOpen.
func Connect(
	t testing.TB, l *loop.Loop, config qpactor.Config, client, server qpactor.Handler,
) (dialled, accepted *qpactor.Conn) {
	t.Helper()
	opened := make(chan *qpactor.Conn, 1)
	server.OnOpen = func(c *qpactor.Conn) { opened <- c }
	dialled = Dial(t, l, Listen(t, l, config, server), config, client)
	return dialled, testenv.Receive(t, opened, "the server's OnOpen")
}

// Echo is an OnMessage that sends each message back.
func Echo(c *qpactor.Conn, m qpactor.Message) {
	if err := c.Send(m.Data); err != nil {
		c.Abort(err)
	}
}

// Recorder keeps what the callbacks of any number of connections were given. A callback blocks if
// 4,096 entries of its kind are unread.
type Recorder struct {
	// Messages gets a copy of each message.
	Messages chan []byte
	// Closed gets the error of each OnClose.
	Closed chan error
}

// NewRecorder returns an empty recorder.
func NewRecorder() *Recorder {
	const capacity = 4096
	return &Recorder{Messages: make(chan []byte, capacity), Closed: make(chan error, capacity)}
}

// Handler returns an OnMessage and an OnClose that record.
func (r *Recorder) Handler() qpactor.Handler {
	return qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { r.Messages <- append([]byte{}, m.Data...) },
		OnClose:   func(_ *qpactor.Conn, err error) { r.Closed <- err },
	}
}

// MemoryOn returns the loop's memory on the device under test.
func MemoryOn(t testing.TB, l *loop.Loop) qpactor.Memory {
	t.Helper()
	memory, err := qpactor.MemoryOn(l, testenv.Device(t))
	require.NoError(t, err)
	return memory
}

// Expose makes a region of size bytes.
func Expose(t testing.TB, memory qpactor.Memory, size int, rights qpactor.Rights) *qpactor.Region {
	t.Helper()
	region, err := memory.Expose(size, rights)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, region.Close()) })
	return region
}

// ReadBuffer returns size bytes for c to READ into or WRITE from.
func ReadBuffer(t testing.TB, c *qpactor.Conn, size int) qpactor.Buffer {
	t.Helper()
	b, err := c.Memory().NewReadBuffer(size)
	require.NoError(t, err)
	t.Cleanup(func() { b.Release() })
	return b
}

// EachProtocol runs test twice: with the managed protocol, and with raw connections.
func EachProtocol(t *testing.T, test func(t *testing.T, config qpactor.Config)) {
	t.Run("managed", func(t *testing.T) { test(t, qpactor.Config{}) })
	t.Run("raw", func(t *testing.T) { test(t, qpactor.Config{Raw: true}) })
}

// EachMode runs test in all four combinations of [EachProtocol] and [EachDispatch], each on a loop
// of its own.
func EachMode(t *testing.T, test func(t *testing.T, l *loop.Loop, config qpactor.Config)) {
	EachProtocol(t, func(t *testing.T, config qpactor.Config) {
		EachDispatch(t, func(t *testing.T, dispatch loop.Config) { test(t, NewLoop(t, dispatch), config) })
	})
}
