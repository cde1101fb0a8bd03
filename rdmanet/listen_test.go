package rdmanet_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

func TestTheSharedLoopLastsAsLongAsItsLastUser(t *testing.T) {
	for range 2 {
		t.Run("from nothing", func(t *testing.T) {
			testenv.CheckLeaks(t)
			ln := listen(t, rdmanet.ListenConfig{})
			client, server := dial(t, rdmanet.Dialer{}, ln), accept(t, ln)
			require.NoError(t, ln.Close())
			_, err := io.Copy(client, pattern(10))
			assert.NoError(t, errors.Join(err, client.Close(), readPattern(server, 10)))
		})
	}
}

func TestAGroupSharesOutTheConnectionsAndOutlivesThem(t *testing.T) {
	group, err := loop.NewGroup(2, loop.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, group.Close()) })
	ln := listen(t, rdmanet.ListenConfig{Group: group})
	for range 2 {
		client, server := dial(t, rdmanet.Dialer{Group: group}, ln), accept(t, ln)
		_, err := io.Copy(client, pattern(10))
		assert.NoError(t, errors.Join(err, client.Close(), readPattern(server, 10)))
	}
	require.NoError(t, ln.Close())
	for _, l := range group.Loops() {
		assert.EqualValues(t, 2, l.Stats().Opened)
		assert.NoError(t, l.Do(func() {}))
	}
}

func TestAFullBacklogRefusesAtOnceUntilAccept(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{Backlog: 2})
	dial(t, rdmanet.Dialer{}, ln)
	dial(t, rdmanet.Dialer{}, ln)
	_, err := rdmanet.DialContext(testenv.Context(t), "tcp", ln.Addr().String())
	assertOpError(t, err, "dial", qpactor.ErrOverloaded)
	assert.ErrorContains(t, err, "backlog is full")
	accept(t, ln)
	dial(t, rdmanet.Dialer{}, ln)
}

func TestAClientMayWriteAndCloseBeforeAccept(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{})
	client := dial(t, rdmanet.Dialer{}, ln)
	_, err := io.Copy(client, pattern(100000))
	require.NoError(t, errors.Join(err, client.Close()))
	assert.NoError(t, readPattern(accept(t, ln), 100000))
}

func TestClosingAListenerResetsThoseNotAccepted(t *testing.T) {
	testenv.CheckLeaks(t)
	ln := listen(t, rdmanet.ListenConfig{})
	client := dial(t, rdmanet.Dialer{}, ln)
	require.NoError(t, ln.Close())
	assertOpError(t, readByte(client), "read", syscall.ECONNRESET)
	assertOpError(t, ln.Close(), "close", net.ErrClosed)
}

func TestAcceptEndsWithItsListenerOrItsLoop(t *testing.T) {
	l := rig.NewTidyLoop(t, loop.Config{})
	closed, orphaned := listen(t, rdmanet.ListenConfig{Loop: l}), listen(t, rdmanet.ListenConfig{Loop: l})
	first := inBackground(func() error { _, err := closed.Accept(); return err })
	second := inBackground(func() error { _, err := orphaned.Accept(); return err })
	require.NoError(t, closed.Close())
	assertOpError(t, first(), "accept", net.ErrClosed)
	require.NoError(t, l.Close())
	assertOpError(t, second(), "accept", loop.ErrClosed)
}

func TestFailedDialsLookLikeThoseOfNet(t *testing.T) {
	testenv.CheckLeaks(t)
	closed := testenv.ClosedAddr(t)
	c, err := rdmanet.DialContext(testenv.Context(t), "tcp", closed.String())
	assert.True(t, c == nil, "not a nil pointer inside an interface") //nolint:testifylint // assert.Nil accepts one
	assertOpError(t, err, "dial", syscall.ECONNREFUSED)
	assert.ErrorIs(t, err, cmevents.ErrNoListener)
	assert.ErrorContains(t, err, "dial rdma "+closed.String()+": ")
	assert.False(t, os.IsTimeout(err))

	silent, err := qpactor.Listen(rig.NewTidyLoop(t, loop.Config{}), testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{
		OnRequest: func(*qpactor.Request) { <-t.Context().Done() },
	})
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err = rdmanet.DialContext(ctx, "tcp", silent.Addr().String())
	assertOpError(t, err, "dial", context.DeadlineExceeded)
	assert.True(t, os.IsTimeout(err))
}

func TestABusyPortIsRefused(t *testing.T) {
	testenv.CheckLeaks(t)
	_, err := rdmanet.Listen("tcp", listen(t, rdmanet.ListenConfig{}).Addr().String())
	assertOpError(t, err, "listen", syscall.EADDRINUSE)
}

func TestTheNetworkPicksTheIPVersion(t *testing.T) {
	testenv.RequireIPv6(t)
	ln, err := rdmanet.Listen("tcp6", netip.AddrPortFrom(testenv.Host6(), 0).String())
	require.NoError(t, err)
	defer ln.Close()
	c, err := rdmanet.Dial("rdma6", ln.Addr().String())
	assert.Equal(t, ln.Addr().String(), own(t, c, err).RemoteAddr().String())
	_, err = rdmanet.Dial("tcp4", ln.Addr().String())
	assert.ErrorAs(t, err, new(*net.AddrError))
}

func TestBadOptionsAreExplained(t *testing.T) {
	testenv.CheckLeaks(t)
	group, err := loop.NewGroup(1, loop.Config{})
	require.NoError(t, err)
	defer group.Close()
	for want, c := range map[string]struct {
		network, address string
		config           rdmanet.ListenConfig
	}{
		"unknown network udp":    {"udp", testenv.ListenAddr(), rdmanet.ListenConfig{}},
		"missing port":           {"tcp", testenv.Host().String(), rdmanet.ListenConfig{}},
		"leave Config.Raw unset": {"tcp", testenv.ListenAddr(), rdmanet.ListenConfig{Config: qpactor.Config{Raw: true}}},
		"set at most one":        {"tcp", testenv.ListenAddr(), rdmanet.ListenConfig{Loop: group.Next(), Group: group}},
	} {
		_, err := c.config.Listen(t.Context(), c.network, c.address)
		assert.ErrorContains(t, err, want)
		dialer := rdmanet.Dialer{Loop: c.config.Loop, Group: c.config.Group, Config: c.config.Config}
		_, err = dialer.Dial(c.network, c.address)
		assert.ErrorContains(t, err, want)
	}
	for _, backlog := range []int{-1, 1 << 30} {
		_, err = (&rdmanet.ListenConfig{Backlog: backlog}).Listen(t.Context(), "tcp", testenv.ListenAddr())
		assertOpError(t, err, "listen", syscall.EINVAL)
	}
}

func TestAnActorCanServeAStream(t *testing.T) {
	ln, err := qpactor.Listen(rig.NewTidyLoop(t, loop.Config{}), testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) { assert.NoError(t, c.Send(m.Data)) },
	})
	require.NoError(t, err)
	c, err := rdmanet.Dial("rdma", ln.Addr().String())
	client := own(t, c, err)
	_, err = io.Copy(client, pattern(100000))
	assert.NoError(t, errors.Join(err, client.CloseWrite(), readPattern(client, 100000)))
}
