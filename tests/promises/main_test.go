package promises

import (
	"flag"
	"fmt"
	"log"
	"sync"
	"testing"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestMain(m *testing.M) {
	// The parallel tests mostly wait for timeouts, so more can overlap than there are cores.
	must(flag.Set("test.parallel", fmt.Sprint(testenv.Scale(6, 3))))
	testenv.Main(m, testenv.Role{Name: "panicker", Main: panickerMain})
}

// must ends a role, which has no test to fail.
func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func eachDispatch(t *testing.T, test func(t *testing.T, config loop.Config)) {
	for _, name := range testenv.Forms("pool", "inline") {
		t.Run(name, func(t *testing.T) { test(t, loop.Config{Inline: name == "inline"}) })
	}
}

func eachProtocol(t *testing.T, test func(t *testing.T, config qpactor.Config)) {
	for _, name := range testenv.Forms("managed", "raw") {
		t.Run(name, func(t *testing.T) { test(t, qpactor.Config{Raw: name == "raw"}) })
	}
}

func eachMode(t *testing.T, test func(t *testing.T, l *loop.Loop, config qpactor.Config)) {
	eachProtocol(t, func(t *testing.T, config qpactor.Config) {
		eachDispatch(t, func(t *testing.T, dispatch loop.Config) { test(t, rig.NewLoop(t, dispatch), config) })
	})
}

// actor is what connections, UD endpoints and multicast endpoints have in common.
type actor interface {
	Do(f func()) error
	AfterFunc(d time.Duration, f func()) *qpactor.Timer
	FlushFunc(done func(error)) error
	Memory() qpactor.Memory
	Close() error
	Abort(cause error)
}

// lent is a message or a datagram.
type lent struct {
	data   []byte
	retain func() qpactor.Buffer
}

// callbacks is a handler for any kind of actor. Neither may be nil.
type callbacks struct {
	onData  func(lent)
	onClose func(error)
}

// subject is an actor under test, with a peer.
type subject struct {
	actor
	peer actor
	// feed has the peer send data to the subject, and send has the subject send it to the peer.
	feed, send func(data []byte) error
	// largest is the longest message that it takes.
	largest int
}

// kind makes one kind of actor, and its peer, on a loop.
type kind struct {
	name string
	open func(t *testing.T, l *loop.Loop, on callbacks) subject
}

var kinds = []kind{
	{"managed", func(t *testing.T, l *loop.Loop, on callbacks) subject { return openConn(t, l, qpactor.Config{}, on) }},
	{"raw", func(t *testing.T, l *loop.Loop, on callbacks) subject {
		return openConn(t, l, qpactor.Config{Raw: true}, on)
	}},
	{"UD", func(t *testing.T, l *loop.Loop, on callbacks) subject {
		return openEndpoint(t, l, qpactor.EndpointConfig{}, on)
	}},
	{"multicast", openMember},
}

// eachKind runs test for each kind of actor and each dispatch, on a loop of its own.
func eachKind(t *testing.T, test func(t *testing.T, l *loop.Loop, k kind)) {
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			eachDispatch(t, func(t *testing.T, config loop.Config) { test(t, rig.NewLoop(t, config), k) })
		})
	}
}

// openConn gives config's IdleTimeout to the subject alone.
func openConn(t *testing.T, l *loop.Loop, config qpactor.Config, on callbacks) subject {
	accepted, peerConfig := make(chan *qpactor.Conn, 1), config
	peerConfig.IdleTimeout = 0
	address := rig.Listen(t, l, peerConfig, qpactor.Handler{OnOpen: func(c *qpactor.Conn) { accepted <- c }})
	c := rig.Dial(t, l, address, config, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { on.onData(lent{m.Data, m.Retain}) },
		OnClose:   func(_ *qpactor.Conn, err error) { on.onClose(err) },
	})
	peer, largest := testenv.Receive(t, accepted), 64<<20
	if config.Raw {
		largest = 4096
	}
	return subject{c, peer, peer.Send, c.Send, largest}
}

func openEndpoint(t *testing.T, l *loop.Loop, config qpactor.EndpointConfig, on callbacks) subject {
	peer := rig.OpenEndpoint(t, l, qpactor.EndpointConfig{RecvDepth: 8}, qpactor.EndpointHandler{})
	e := rig.OpenEndpoint(t, l, config, qpactor.EndpointHandler{
		OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { on.onData(lent{d.Data, d.Retain}) },
		OnClose:    func(_ *qpactor.Endpoint, err error) { on.onClose(err) },
	})
	there, back := rig.PeerOf(t, peer, e), rig.PeerOf(t, e, peer)
	feed, send := func(data []byte) error { return peer.Send(there, data) }, func(data []byte) error { return e.Send(back, data) }
	return subject{e, peer, feed, send, e.MTU()}
}

func openMember(t *testing.T, l *loop.Loop, on callbacks) subject {
	peer, group := rig.OpenMulticast(t, l, mcast.Config{RecvDepth: 8}, mcast.Handler{}), testenv.MulticastGroup()
	e := rig.OpenMulticast(t, l, mcast.Config{IgnoreOwn: true}, mcast.Handler{
		OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) { on.onData(lent{d.Data, d.Retain}) },
		OnClose:    func(_ *mcast.Endpoint, err error) { on.onClose(err) },
	})
	own, peers := rig.Join(t, e, group, mcast.JoinConfig{}), rig.Join(t, peer, group, mcast.JoinConfig{SendOnly: true})
	return subject{e, peer, peers.Publish, own.Publish, e.MTU()}
}

// gate holds callbacks until it is opened, or the test ends.
type gate struct {
	// entered gets a value for each callback that has come to wait.
	entered chan struct{}
	opened  chan struct{}
	ended   <-chan struct{}
	open    func()
}

func newGate(t *testing.T) *gate {
	g := &gate{entered: make(chan struct{}, 1<<16), opened: make(chan struct{}), ended: t.Context().Done()}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	return g
}

func (g *gate) wait() {
	g.entered <- struct{}{}
	select {
	case <-g.opened:
	case <-g.ended:
	}
}
