//go:build linux

package interfaces

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// lastWord is the latest that somebody has heard.
type lastWord struct{ word atomic.Pointer[string] }

func (w *lastWord) hear(data []byte) { w.word.Store(new(string(data))) }

func (w *lastWord) is(word string) bool {
	last := w.word.Load()
	return last != nil && *last == word
}

// repeatUntil is for datagrams and dials, which may fail for a moment after the network is back.
func repeatUntil(t *testing.T, what string, try func() (done bool)) {
	t.Helper()
	require.Eventually(t, try, testenv.Timeout(), time.Duration(testenv.Scale(2, 20))*time.Millisecond, what)
}

// member is an endpoint in one group.
type member struct {
	*mcast.Group
	sendOnly         bool
	heard            lastWord
	losses, rejoins  atomic.Int32
	accepted, errors atomic.Uint64
	closed           chan error
}

func join(t *testing.T, l *loop.Loop, addr netip.Addr, group string, config mcast.JoinConfig) *member {
	m := &member{sendOnly: config.SendOnly, closed: make(chan error, 1)}
	e, err := mcast.Open(l, mcast.Config{LocalAddr: addr, RecvDepth: 16}, mcast.Handler{
		OnDatagram:   func(_ *mcast.Endpoint, d mcast.Datagram) { m.heard.hear(d.Data) },
		OnGroupError: func(*mcast.Endpoint, *mcast.Group, error) { m.losses.Add(1) },
		OnRejoin:     func(*mcast.Endpoint, *mcast.Group) { m.rejoins.Add(1) },
		OnSendError:  func(*mcast.Endpoint, qpactor.Peer, error) { m.errors.Add(1) },
		OnClose:      func(_ *mcast.Endpoint, err error) { m.closed <- err },
	})
	require.NoError(t, err)
	m.Group = rig.Join(t, e, group, config)
	return m
}

func (m *member) say(word string) {
	if m.Publish([]byte(word)) == nil {
		m.accepted.Add(1)
	}
}

func requireHeard(t *testing.T, from, to *member, word string) {
	t.Helper()
	repeatUntil(t, "a member does not hear "+word, func() bool {
		from.say(word)
		return to.heard.is(word)
	})
}

// servers is an echo listener of each kind on one address.
type servers struct{ conns, datagrams *qpactor.Listener }

func listen(t *testing.T, l *loop.Loop, addr netip.Addr) (s servers) {
	var err error
	address := netip.AddrPortFrom(addr, 0).String()
	s.conns, err = qpactor.Listen(l, address, qpactor.Config{}, qpactor.Handler{OnMessage: rig.Echo})
	require.NoError(t, err)
	s.datagrams, err = qpactor.ListenEndpoints(l, address, qpactor.EndpointConfig{RecvDepth: 16}, qpactor.EndpointHandler{
		OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) { _ = e.Send(d.From, d.Data) }, // A failure shows as silence.
	})
	require.NoError(t, err)
	return s
}

// client is a connection and an endpoint to a pair of servers.
type client struct {
	conn                     *qpactor.Conn
	endpoint                 *qpactor.Endpoint
	connHeard, endpointHeard lastWord
	connEnded                atomic.Pointer[error]
}

func dial(t *testing.T, l *loop.Loop, s servers) *client {
	c, ctx := &client{}, testenv.Context(t)
	// A request that meets a listener as it binds again may get no answer.
	attempt := func(dial func(context.Context) error) func() bool {
		return func() bool {
			ctx, cancel := context.WithTimeout(ctx, testenv.Timeout()/20)
			defer cancel()
			return dial(ctx) == nil
		}
	}
	repeatUntil(t, "the listener for connections is deaf", attempt(func(ctx context.Context) (err error) {
		c.conn, err = qpactor.Dial(ctx, l, s.conns.Addr().String(), qpactor.Config{PeerTimeout: testenv.Timeout() / 6}, qpactor.Handler{
			OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { c.connHeard.hear(m.Data) },
			OnClose:   func(_ *qpactor.Conn, err error) { c.connEnded.Store(&err) },
		})
		return err
	}))
	repeatUntil(t, "the listener for endpoints is deaf", attempt(func(ctx context.Context) (err error) {
		c.endpoint, err = qpactor.DialEndpoint(ctx, l, s.datagrams.Addr().String(), qpactor.EndpointConfig{RecvDepth: 16}, qpactor.EndpointHandler{
			OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { c.endpointHeard.hear(d.Data) },
		})
		return err
	}))
	return c
}

// requireServed lets the connection off if it has ended with a cause.
func (c *client) requireServed(t *testing.T, word string) {
	t.Helper()
	repeatUntil(t, "an endpoint gets no echo of "+word, func() bool {
		_ = c.endpoint.Send(c.endpoint.Peer(), []byte(word)) // A failure shows as silence.
		return c.endpointHeard.is(word)
	})
	_ = c.conn.Send([]byte(word)) // A failure shows in OnClose.
	testenv.Eventually(t, func() bool {
		cause := c.connEnded.Load()
		return c.connHeard.is(word) || cause != nil && *cause != nil
	}, "a connection neither carries on nor is told")
}
