//go:build cgo && linux

package nics

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// The shared harness is tied to the provider that a package's tests run on, so these tests have their own.

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	return ctx
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data)
	return data
}

func device(t *testing.T) *verbs.Device {
	t.Helper()
	devices, err := must(verbs.Open(verbs.Auto)).Devices()
	require.NoError(t, err)
	return devices[0]
}

// openLoop returns a loop that must leave nothing pinned.
func openLoop(t *testing.T, config loop.Config) *loop.Loop {
	t.Helper()
	l, err := loop.New(config)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = l.Close() // A test may leave connections to be aborted.
		<-l.Done()
		assert.Zero(t, observe().pinned, "bytes left pinned")
	})
	return l
}

// inbox keeps what one connection's callbacks were given.
type inbox struct {
	messages chan []byte
	closed   chan error
}

func newInbox() *inbox { return &inbox{make(chan []byte, 64), make(chan error, 1024)} }

func (in *inbox) handler() qpactor.Handler {
	return qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { in.messages <- bytes.Clone(m.Data) },
		OnClose:   func(_ *qpactor.Conn, err error) { in.closed <- err },
	}
}

func (in *inbox) expect(t *testing.T, want []byte) {
	t.Helper()
	select {
	case got := <-in.messages:
		require.True(t, bytes.Equal(want, got), "a message of %d bytes came as %d other bytes", len(want), len(got))
	case err := <-in.closed:
		t.Fatalf("the connection closed: %v", err)
	case <-patient(t).Done():
		t.Fatal("no message came")
	}
}

// end waits for OnClose, and returns its cause.
func (in *inbox) end(t *testing.T) error {
	t.Helper()
	select {
	case err := <-in.closed:
		return err
	case <-patient(t).Done():
		t.Fatal("OnClose did not run")
		return nil
	}
}

// echoing is a server's handler, whose closes go to the inbox.
func (in *inbox) echoing() qpactor.Handler {
	handler := in.handler()
	handler.OnMessage = func(c *qpactor.Conn, m qpactor.Message) {
		if err := c.Send(m.Data); err != nil {
			c.Abort(err)
		}
	}
	return handler
}

// client is a connection to an echo server.
type client struct {
	*qpactor.Conn
	*inbox
}

func dialEcho(t *testing.T, l *loop.Loop, ln *qpactor.Listener, config qpactor.Config) (client, error) {
	in := newInbox()
	c, err := qpactor.Dial(patient(t), l, netip.AddrPortFrom(netip.MustParseAddr(host), ln.Addr().Port()).String(), config, in.handler())
	return client{c, in}, err
}

func serveEcho(t *testing.T, l *loop.Loop, config qpactor.Config) (*qpactor.Listener, *inbox) {
	t.Helper()
	server := newInbox()
	ln, err := qpactor.Listen(l, host+":0", config, server.echoing())
	require.NoError(t, err)
	return ln, server
}

func connectEcho(t *testing.T, l *loop.Loop, config qpactor.Config) (c client, server *inbox) {
	t.Helper()
	ln, server := serveEcho(t, l, config)
	c, err := dialEcho(t, l, ln, config)
	require.NoError(t, err)
	return c, server
}

func (c client) echo(t *testing.T, size int) {
	t.Helper()
	data := noise(size)
	require.NoError(t, c.Send(data))
	c.expect(t, data)
}

// bare is one end of a connection made with verbs and cmevents alone.
type bare struct {
	id          *cmevents.ID
	qp          *verbs.QP
	cq          *verbs.CQ
	mr          *verbs.MR
	established cmevents.Event
}

func awaitEvent(t *testing.T, channel *cmevents.Channel, want cmevents.EventType) cmevents.Event {
	t.Helper()
	event, err := channel.Wait(patient(t))
	require.NoError(t, err)
	require.Equal(t, want, event.Type, "%v", event.Err)
	return event
}

func equip(id *cmevents.ID) *bare {
	pd := must(id.Device().NewPD())
	b := &bare{id: id, cq: must(id.Device().NewCQ(64, nil))}
	b.mr = must(pd.NewMR(4096, verbs.AccessLocalWrite|verbs.AccessRemoteWrite|verbs.AccessRemoteRead))
	b.qp = must(id.NewQP(pd, verbs.QPConfig{SendCQ: b.cq, SignalAll: true}))
	return b
}

// connectBare leaves its objects to the end of the child. The dialler serves 2 READs at a time, and issues 4.
func connectBare(t *testing.T) (dialler, acceptor *bare) {
	t.Helper()
	p := must(verbs.Open(verbs.Auto))
	here, there := must(cmevents.NewChannel(p)), must(cmevents.NewChannel(p))
	listener, id := must(there.NewID(cmevents.SpaceTCP)), must(here.NewID(cmevents.SpaceTCP))
	require.NoError(t, listener.Bind(netip.MustParseAddrPort(host+":0")))
	require.NoError(t, listener.Listen(0))
	require.NoError(t, id.ResolveAddr(netip.AddrPort{}, listener.LocalAddr(), 0))
	awaitEvent(t, here, cmevents.EventAddrResolved)
	require.NoError(t, id.ResolveRoute(0))
	awaitEvent(t, here, cmevents.EventRouteResolved)
	dialler = equip(id)
	require.NoError(t, id.Connect(cmevents.ConnParam{ResponderResources: 2, InitiatorDepth: 4}))
	acceptor = equip(awaitEvent(t, there, cmevents.EventConnectRequest).ID)
	require.NoError(t, acceptor.id.Accept(cmevents.ConnParam{}))
	dialler.established = awaitEvent(t, here, cmevents.EventEstablished)
	acceptor.established = awaitEvent(t, there, cmevents.EventEstablished)
	return dialler, acceptor
}

// completions returns those of all that was posted, which the imitation has already carried out.
func (b *bare) completions(t *testing.T, count int) []verbs.Completion {
	t.Helper()
	into := make([]verbs.Completion, count+1)
	require.Equal(t, count, must(b.cq.Poll(into)))
	for _, completion := range into[:count] {
		require.NoError(t, completion.Err())
	}
	return into[:count]
}
