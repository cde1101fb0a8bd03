package rdmatest_test

import (
	"net/netip"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmatest"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func newFabric(t *testing.T, config rdmatest.Config) *rdmatest.Fabric {
	t.Helper()
	f, err := rdmatest.New(config)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, f.Close()) })
	return f
}

func listener() (handler qpactor.Handler, messages chan string, ended chan error) {
	messages, ended = make(chan string, 256), make(chan error, 1)
	return qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { messages <- string(m.Data) },
		OnClose:   func(_ *qpactor.Conn, err error) { ended <- err },
	}, messages, ended
}

func TestPairKeepsTheHandlersCallbacks(t *testing.T) {
	for _, raw := range []bool{false, true} {
		client, toClient, _ := listener()
		server, _, serverEnded := listener()
		server.OnOpen = func(c *qpactor.Conn) { assert.NoError(t, c.Send([]byte("welcome"))) }
		dialled, accepted := rdmatest.Pair(t, qpactor.Config{Raw: raw}, client, server)

		assert.Equal(t, dialled.RemoteAddr(), accepted.LocalAddr())
		assert.Equal(t, "welcome", testenv.Receive(t, toClient))
		require.NoError(t, dialled.Close())
		assert.NoError(t, testenv.Receive(t, serverEnded))
	}
}

func TestPairReportsARejection(t *testing.T) {
	_, _, err := newFabric(t, rdmatest.Config{}).Pair(testenv.Context(t), qpactor.Config{}, qpactor.Handler{},
		qpactor.Handler{OnRequest: func(*qpactor.Request) {}})
	assert.ErrorIs(t, err, cmevents.ErrRejected)
}

func TestReorderingLeavesMessagesInOrder(t *testing.T) {
	client, replies, _ := listener()
	dialled, _, err := newFabric(t, rdmatest.Config{ReorderSeed: 7}).Pair(testenv.Context(t), qpactor.Config{}, client, echo)
	require.NoError(t, err)
	for i := range cap(replies) {
		require.NoError(t, dialled.Send([]byte(strconv.Itoa(i))))
	}
	for i := range cap(replies) {
		require.Equal(t, strconv.Itoa(i), testenv.Receive(t, replies))
	}
}

func TestBreakEndsOnlyThatConnection(t *testing.T) {
	f := newFabric(t, rdmatest.Config{})
	spared, replies, _ := listener()
	bystander, _, err := f.Pair(testenv.Context(t), qpactor.Config{}, spared, echo)
	require.NoError(t, err)

	for _, raw := range []bool{false, true} {
		client, _, clientEnded := listener()
		server, _, serverEnded := listener()
		dialled, _, err := f.Pair(testenv.Context(t), qpactor.Config{Raw: raw}, client, server)
		require.NoError(t, err)
		require.NoError(t, rdmatest.Break(dialled))
		assert.ErrorContains(t, testenv.Receive(t, clientEnded), "the QP failed")
		serverErr := testenv.Receive(t, serverEnded)
		if !raw {
			assert.ErrorIs(t, serverErr, qpactor.ErrReset)
		}
		assert.NoError(t, rdmatest.Break(dialled), "it has ended")
	}

	require.NoError(t, bystander.Send([]byte("still here")))
	assert.Equal(t, "still here", testenv.Receive(t, replies))
}

func TestOwnLoops(t *testing.T) {
	f := newFabric(t, rdmatest.Config{})
	outside, err := loop.New(loop.Config{})
	require.NoError(t, err)
	defer outside.Close()
	inside, err := loop.New(loop.Config{Provider: f.ProviderName()})
	require.NoError(t, err)
	defer inside.Close()

	server, _, serverEnded := listener()
	opened := make(chan struct{})
	server.OnOpen = func(*qpactor.Conn) { close(opened) }
	ln, err := qpactor.Listen(inside, f.ListenAddr(), qpactor.Config{}, server)
	require.NoError(t, err)
	c, err := qpactor.Dial(testenv.Context(t), outside, ln.Addr().String(), qpactor.Config{}, qpactor.Handler{})
	require.NoError(t, err)
	testenv.Receive(t, opened)
	assert.ErrorContains(t, rdmatest.Break(c), "not on a test fabric")

	f.RemoveDevice()
	assert.ErrorIs(t, testenv.Receive(t, serverEnded), cmevents.ErrDeviceRemoved)
	assert.ErrorContains(t, f.Close(), "still open")
}

func TestRestoredDeviceServes(t *testing.T) {
	f := newFabric(t, rdmatest.Config{})
	client, replies, ended := listener()
	everywhere, err := qpactor.Listen(f.Loop(), ":0", qpactor.Config{}, echo)
	require.NoError(t, err)
	address := netip.AddrPortFrom(testenv.Host(), everywhere.Addr().Port()).String()
	_, err = qpactor.Dial(testenv.Context(t), f.Loop(), address, qpactor.Config{}, client)
	require.NoError(t, err)

	f.RemoveDevice()
	assert.Error(t, testenv.Receive(t, ended))
	_, err = qpactor.Dial(testenv.Context(t), f.Loop(), address, qpactor.Config{}, client)
	require.Error(t, err)

	f.RestoreDevice()
	dialled, err := qpactor.Dial(testenv.Context(t), f.Loop(), address, qpactor.Config{}, client)
	require.NoError(t, err)
	require.NoError(t, dialled.Send([]byte("back")))
	assert.Equal(t, "back", testenv.Receive(t, replies))
}

func TestUnknownProvider(t *testing.T) {
	_, err := rdmatest.New(rdmatest.Config{Loop: loop.Config{Provider: "none"}})
	assert.ErrorContains(t, err, "no such provider")
}
