package dispatch

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// warmUp is more messages than a new actor handles on other workers.
const warmUp = 16

func skipInGuest(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("this does not depend on the device")
	}
}

// link is an actor under test, and its peer on another loop.
type link struct {
	// send goes from the actor to its peer, and feed the other way.
	send, feed func([]byte) error
	// flushFeed returns once all that was fed has left the peer.
	flushFeed func(context.Context) error
	// These are nil for datagrams.
	conn, peer *qpactor.Conn
}

// kind opens one kind of link. onData is the actor's callback, and onPeerData its peer's.
type kind struct {
	name string
	open func(t *testing.T, near, far *loop.Loop, onData, onPeerData func([]byte)) *link
}

const largeMessage = 64 << 10

var (
	managed   = connections("managed", qpactor.Config{})
	unshared  = connections("managed without an SRQ", qpactor.Config{SharedRecvDepth: -1})
	raw       = connections("raw", qpactor.Config{Raw: true, RecvSize: largeMessage})
	unicast   = kind{"UD", openEndpoints}
	multicast = kind{"multicast", openMembers}
	// alwaysOnPoller has its callbacks run by the goroutine that polls, however slow they are.
	alwaysOnPoller = connections("Config.Inline", qpactor.Config{Inline: true})
)

func eachKind(t *testing.T, test func(t *testing.T, k kind)) {
	for _, k := range slices.Concat(testenv.Forms(managed, unshared), []kind{raw}, testenv.Forms(unicast, multicast)) {
		t.Run(k.name, func(t *testing.T) { test(t, k) })
	}
}

func connections(name string, config qpactor.Config) kind {
	return kind{name, func(t *testing.T, near, far *loop.Loop, onData, onPeerData func([]byte)) *link {
		accepted := make(chan *qpactor.Conn, 1)
		address := rig.Listen(t, far, config, qpactor.Handler{
			OnOpen:    func(c *qpactor.Conn) { accepted <- c },
			OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { onPeerData(m.Data) },
		})
		c := rig.Dial(t, near, address, config, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { onData(m.Data) }})
		peer := testenv.Receive(t, accepted)
		return &link{c.Send, peer.Send, peer.Flush, c, peer}
	}}
}

// fewReceives spares the guest the registering of megabytes for each endpoint.
const fewReceives = 64

func openEndpoints(t *testing.T, near, far *loop.Loop, onData, onPeerData func([]byte)) *link {
	open := func(l *loop.Loop, on func([]byte)) *qpactor.Endpoint {
		return rig.OpenEndpoint(t, l, qpactor.EndpointConfig{RecvDepth: fewReceives}, qpactor.EndpointHandler{
			OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { on(d.Data) },
		})
	}
	e, peer := open(near, onData), open(far, onPeerData)
	there, back := rig.PeerOf(t, e, peer), rig.PeerOf(t, peer, e)
	return &link{
		send:      func(data []byte) error { return e.Send(there, data) },
		feed:      func(data []byte) error { return peer.Send(back, data) },
		flushFeed: peer.Flush,
	}
}

func openMembers(t *testing.T, near, far *loop.Loop, onData, onPeerData func([]byte)) *link {
	open := func(l *loop.Loop, on func([]byte)) (hears string, e *mcast.Endpoint) {
		e = rig.OpenMulticast(t, l, mcast.Config{RecvDepth: fewReceives}, mcast.Handler{
			OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) { on(d.Data) },
		})
		hears = testenv.MulticastGroup()
		rig.Join(t, e, hears, mcast.JoinConfig{})
		return hears, e
	}
	// Each direction has a group, so that nobody gets its own datagrams back.
	back, e := open(near, onData)
	there, peer := open(far, onPeerData)
	sendOnly := mcast.JoinConfig{SendOnly: true}
	return &link{send: rig.Join(t, e, there, sendOnly).Publish, feed: rig.Join(t, peer, back, sendOnly).Publish, flushFeed: peer.Flush}
}

// handler is a callback that a test sets, or replaces, once the link is open.
type handler struct{ f atomic.Pointer[func([]byte)] }

func (h *handler) set(f func([]byte)) { h.f.Store(&f) }

func (h *handler) call(data []byte) {
	if f := h.f.Load(); f != nil {
		(*f)(data)
	}
}

func ignore([]byte) {}

// signal returns a callback, and a channel that gets a value for each call.
func signal() (func([]byte), chan struct{}) {
	called := make(chan struct{}, 1<<10)
	return func([]byte) { called <- struct{}{} }, called
}

// comes is testenv.Receive for a callback, which must not end the test's goroutine.
func comes(t *testing.T, signalled <-chan struct{}) bool {
	select {
	case <-signalled:
		return true
	case <-t.Context().Done():
	case <-time.After(testenv.Timeout() / 2):
	}
	return false
}

// stoppableLoop is a loop that can be kept from polling, so that one poll then finds many messages.
type stoppableLoop struct {
	*loop.Loop
	polling sync.RWMutex
}

func newStoppableLoop(t *testing.T, config loop.Config) *stoppableLoop {
	l := new(stoppableLoop)
	device, name := rig.Faulty(t, faulty.Config{})
	device.SetHook(func(call faulty.Call) error {
		if call == faulty.Poll {
			l.polling.RLock()
			defer l.polling.RUnlock()
		}
		return nil
	})
	config.Provider = name
	l.Loop = rig.NewLoop(t, config)
	return l
}

func (l *stoppableLoop) withoutPolling(f func()) {
	l.polling.Lock()
	defer l.polling.Unlock()
	f()
}

// feedAtOnce has each link get the messages 0 to count-1, of one byte, which take turns.
func (l *stoppableLoop) feedAtOnce(t *testing.T, links []*link, count int) {
	l.withoutPolling(func() {
		for number := range count {
			for _, each := range links {
				require.NoError(t, each.feed([]byte{byte(number)}))
			}
		}
		for _, each := range links {
			require.NoError(t, each.flushFeed(testenv.Context(t)))
		}
	})
}

// witness knows which goroutine polls a loop, since its connection's callbacks always run there.
type witness struct {
	*link
	poller atomic.Uint64
	seen   chan struct{}
}

func newWitness(t *testing.T, near, far *loop.Loop) *witness {
	w := &witness{seen: make(chan struct{}, 1)}
	w.link = alwaysOnPoller.open(t, near, far, func([]byte) {
		w.poller.Store(uint64(goroutine.Current()))
		w.seen <- struct{}{}
	}, ignore)
	return w
}

// look finds the goroutine that polls now. It stays the same until a callback blocks it.
func (w *witness) look(t *testing.T) {
	assert.NoError(t, w.feed(nil))
	testenv.Receive(t, w.seen)
}

func (w *witness) callerPolls() bool { return w.poller.Load() == uint64(goroutine.Current()) }
