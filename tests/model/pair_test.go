package model

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	highWater  = 32 << 10
	largestRaw = 4 << 10
	// long takes several frames, and large also takes a turn.
	long         = 40 << 10
	large        = 100 << 10
	largest      = reassemblyLimit
	regionSize   = 8 << 10
	headerSize   = 5
	plannedPanic = "a planned panic"
)

func defaultConfig() qpactor.Config { return qpactor.Config{HighWater: highWater} }

// order is a message's first byte, and tells its receiver what to do.
type order byte

const (
	keep order = iota
	// retain holds the message's buffer until the next such message.
	retain
	answer
	// reply is the answer. Replies are numbered apart, since the handler sends them and the driver the rest.
	reply
	crash
	// block holds the handler until the driver lets it go.
	block
	// retainOften takes the message several times, and gives some of that back at once.
	retainOften
	// readBack has the handler wait for a READ.
	readBack
	// blank has only its header filled in, and so must hold zeros.
	blank
)

var noise = func() []byte {
	b := make([]byte, largest+256)
	for i := range b {
		b[i] = byte(i*i>>3 + i)
	}
	return b
}()

var zeros = make([]byte, max(largest, scratchSize()))

func allZero(data []byte) bool { return bytes.Equal(data, zeros[:len(data)]) }

// body is what follows a message's header.
func body(o order, number byte, size int) []byte {
	if o == blank {
		return zeros[:size]
	}
	return noise[number:][:size]
}

func message(o order, number uint32, size int) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{byte(o)}, number), body(o, byte(number), size-headerSize)...)
}

// pair is one connection, or the attempt at one.
type pair struct {
	w              *world
	config         qpactor.Config
	client, server *end
	route          route
	err            error
	// relay is the link between the ends, if it is one that can fall silent.
	relay *testenv.Relay
	// harmed is set before anything that may end the connection badly, and closing before anything that ends it well.
	harmed, closing atomic.Bool
}

// end is one end of a connection, and the checker of its callbacks.
type end struct {
	w    *world
	pair *pair
	peer *end
	host *host
	name string
	// loops are the host's at the time of the dial.
	loops  []*loop.Loop
	placer placer
	conn   atomic.Pointer[qpactor.Conn]

	// These belong to the driver.
	paused, closed  bool
	region, scratch *qpactor.Region
	tasks           uint32
	// longest is the size of the longest message that the driver has sent.
	longest int

	remote atomic.Pointer[qpactor.Remote]
	// aborted is set before the end is told to drop what it has not delivered.
	aborted atomic.Bool
	gate    chan struct{}
	// gateIsOpen ends once the test has stopped waiting for the handler to block.
	gateIsOpen                         context.Context
	openGate                           context.CancelFunc
	blocked, awaitsWritable, crashed   atomic.Bool
	inside, opens, closes, outstanding atomic.Int32
	sent, replied, got, gotReplies     atomic.Uint32
	tasksRun, announced, noticed       atomic.Uint32
	// endless is set once the end has work that renews itself, and so always has a result to come.
	endless atomic.Bool
	// transferring counts the long operations that have no result yet.
	transferring atomic.Int32
	cause        atomic.Pointer[error]
	retained     atomic.Pointer[qpactor.Buffer]
}

func (e *end) String() string {
	if c := e.conn.Load(); c != nil {
		return fmt.Sprintf("%s (raw %t, cause %v, %+v)", e.name, e.pair.config.Raw, e.err(), c.Stats())
	}
	return e.name
}

// dial connects through a listener of the pair's own, which with asks has an OnRequest.
func (w *world) dial(config qpactor.Config, asks bool) *pair {
	return w.dialBy(config, route{asks: asks})
}

// route is the way in which a connection comes about.
type route struct {
	// asks gives the listener an OnRequest. With handsOver, that chooses the connection's loop and handler.
	asks, handsOver bool
	relayed         bool
	// places gives both ends an OnLargeMessage.
	places bool
}

func (w *world) dialBy(config qpactor.Config, r route) *pair {
	p := &pair{w: w, config: config, route: r}
	p.client, p.server = w.newEnd(p, w.client, "client"), w.newEnd(p, w.server, "server")
	p.client.peer, p.server.peer = p.server, p.client
	// Nothing holds a raw sender back where the device does not.
	p.harmed.Store(w.troubled || config.Raw && !w.can(provider.CapWaitsForReceive))
	w.pairs = append(w.pairs, p)
	p.err = p.connect(w.sabotage.alter(config))
	if p.err != nil {
		w.check(isolated, p.harmed.Load(), "a dial failed for no reason: %v", p.err)
	}
	// The other half of the connections have traffic and faults while they move to shared memory.
	if len(w.pairs)%2 == 1 && p.healthy() && !r.relayed {
		p.awaitCarrier()
	}
	return p
}

// awaitCarrier makes sure that what follows tests the carrier of this run.
func (p *pair) awaitCarrier() {
	c := p.client.conn.Load()
	want := testenv.Carrier()
	isSettled := func() bool {
		// Worlds that run side by side can take the device to its limit of rings.
		carrier := c.Stats().Carrier
		return carrier == want || carrier == verbs.CarrierTCPAtLimit
	}
	p.w.await(isolated, isSettled, "%v never used %v", p.client, want)
}

func (w *world) newEnd(p *pair, h *host, role string) *end {
	e := &end{w: w, pair: p, host: h, loops: h.group.Loops(), name: fmt.Sprintf("%s %d", role, len(w.pairs)), gate: make(chan struct{})}
	e.gateIsOpen, e.openGate = context.WithCancel(context.Background())
	return e
}

func (p *pair) connect(config qpactor.Config) error {
	w, handler := p.w, p.server.handler()
	own := handler
	if p.route.handsOver {
		handler = qpactor.Handler{OnRequest: func(r *qpactor.Request) {
			defer p.server.enter()()
			loops := p.server.loops
			if c, err := r.AcceptWith(qpactor.AcceptOptions{Loop: loops[len(loops)-1], Config: &config, Handler: &own}); err == nil {
				p.server.conn.Store(c)
			}
		}}
	} else if p.route.asks {
		handler.OnRequest = func(r *qpactor.Request) {
			defer p.server.enter()()
			if c, err := r.Accept(nil); err == nil {
				p.server.conn.Store(c)
			}
		}
	}
	ln, err := qpactor.ListenGroup(w.server.group, testenv.ListenAddr(), config, handler)
	if err != nil {
		return err
	}
	defer ln.Close()
	address := ln.Addr().String()
	if p.route.relayed {
		p.relay, err = testenv.StartRelay(address)
		if err != nil {
			return err
		}
		address, w.relays = p.relay.Addr, append(w.relays, p.relay)
	}
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Timeout())
	defer cancel()
	c, err := qpactor.Dial(ctx, w.client.group.Next(), address, config, p.client.handler())
	w.check(answered, ctx.Err() == nil, "a dial hung: %v", err)
	if err == nil {
		p.client.conn.Store(c)
	}
	return err
}

func (e *end) err() error {
	if cause := e.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

// healthy reports whether nothing has been done that could end the connection.
func (p *pair) healthy() bool { return p.err == nil && !p.harmed.Load() && !p.closing.Load() }

// enter checks what holds for every callback, and returns the func to call as it ends.
func (e *end) enter() (leave func()) {
	e.w.check(serial, e.inside.Add(1) == 1, "%s: callbacks overlap", e.name)
	e.w.check(bracketed, e.closes.Load() == 0, "%s: a callback after OnClose", e.name)
	runtime.Gosched()
	return func() { e.inside.Add(-1) }
}

func (e *end) handler() qpactor.Handler {
	handler := qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			defer e.enter()()
			e.conn.Store(c)
			e.w.check(bracketed, e.opens.Add(1) == 1, "%s: a second OnOpen", e.name)
		},
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			defer e.enter()()
			e.w.check(bracketed, e.opens.Load() == 1, "%s: a message before OnOpen", e.name)
			defer e.checkPlace(m.Data)()
			e.receive(c, m)
		},
		OnWriteImmediate: func(_ *qpactor.Conn, notice qpactor.WriteNotice) {
			defer e.enter()()
			e.noticed.Add(1)
			e.w.check(intact, notice.Length == int(notice.Immediate), "%s: a WRITE of %d bytes was announced as %d", e.name, notice.Immediate, notice.Length)
		},
		OnWritable: func(*qpactor.Conn) {
			defer e.enter()()
			e.awaitsWritable.Store(false)
		},
		OnClose: func(c *qpactor.Conn, err error) {
			defer e.enter()()
			e.conn.Store(c)
			e.w.check(answered, e.outstanding.Load() == 0, "%s: OnClose with %d results to come", e.name, e.outstanding.Load())
			arrived, delivered := c.Stats().MessagesReceived, e.got.Load()+e.gotReplies.Load()
			e.w.check(bracketed, arrived == uint64(delivered) || e.aborted.Load() || e.crashed.Load(),
				"%s: OnClose after %d of the %d messages that had arrived", e.name, delivered, arrived)
			e.swapRetained(nil)
			e.checkPlace(nil)()
			e.cause.Store(&err)
			e.closes.Add(1)
		},
	}
	if e.pair.route.places {
		handler.OnLargeMessage = func(_ *qpactor.Conn, size int, first []byte) qpactor.Buffer {
			defer e.enter()()
			return e.place(size, first)
		}
	}
	return e.w.sabotage.wrap(handler)
}

func wellFormed(data []byte) bool {
	return len(data) >= headerSize && bytes.Equal(data[headerSize:], body(order(data[0]), data[4], len(data)-headerSize))
}

func (e *end) receive(c *qpactor.Conn, m qpactor.Message) {
	if !e.w.check(intact, wellFormed(m.Data), "%s: a corrupt message of %d bytes", e.name, len(m.Data)) {
		return
	}
	o, number, count := order(m.Data[0]), binary.BigEndian.Uint32(m.Data[1:]), &e.got
	if o == reply {
		count = &e.gotReplies
	}
	want := count.Add(1) - 1
	e.w.check(intact, number == want, "%s: got message %d in place of %d", e.name, number, want)

	switch o {
	case retain:
		e.swapRetained(new(m.Retain()))
	case retainOften:
		e.w.retainAndRelease(m.Data, m.Retain)
		e.swapRetained(new(m.Retain()))
		e.w.retainAndRelease(m.Data, m.Retain)
	case answer:
		err := c.Send(message(reply, e.replied.Load(), len(m.Data)))
		if err == nil {
			e.replied.Add(1)
		}
		e.w.check(bounded, err == nil || errors.Is(err, net.ErrClosed), "%s: a reply was refused: %v", e.name, err)
	case crash:
		e.crashed.Store(true)
		panic(plannedPanic)
	case block:
		e.blocked.Store(true)
		select {
		case <-e.gate:
		case <-e.gateIsOpen.Done():
		}
	case readBack:
		e.readAndWait(c)
	default:
	}
	e.w.check(intact, wellFormed(m.Data), "%s: a message changed under its handler", e.name)
}

// retainAndRelease gives lent bytes back before their callback has returned, and then overwrites what seems to be free.
func (w *world) retainAndRelease(lent []byte, retain func() qpactor.Buffer) {
	want, b := bytes.Clone(lent), retain()
	w.check(intact, bytes.Equal(want, b.Bytes()), "Retain gave other bytes")
	w.check(returned, b.Release(), "a retained buffer was not its holder's")
	qpactor.Message{Data: make([]byte, len(lent))}.Retain().Release()
	w.check(intact, bytes.Equal(want, lent), "%d lent bytes changed when a retained buffer was released", len(lent))
}

func (e *end) swapRetained(next *qpactor.Buffer) {
	if old := e.retained.Swap(next); old != nil {
		e.w.check(intact, wellFormed(old.Bytes()), "%s: a retained message changed", e.name)
		e.w.check(returned, old.Release(), "%s: a retained buffer was released behind its holder's back", e.name)
	}
}

// excused checks that an operation's error has a reason.
func (e *end) excused(err error, what string) {
	e.w.check(isolated, err == nil || !e.pair.healthy(), "%s: %s failed for no reason: %v", e.name, what, err)
}

func (e *end) readAndWait(c *qpactor.Conn) {
	dst, err := c.Memory().NewReadBuffer(regionSize)
	e.excused(err, "getting a buffer")
	if err != nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), e.w.patience(live))
	defer cancel()
	err = e.w.sabotage.read(ctx, c, dst, *e.peer.remote.Load())
	if e.w.check(live, ctx.Err() == nil, "%s: a handler waited in vain for a READ: %v", e.name, err) {
		e.readEnded(dst, 0, err)
	}
	dst.Release()
}

func (e *end) readEnded(dst qpactor.Buffer, offset int, err error) {
	e.excused(err, "a READ")
	e.w.check(intact, err != nil || bytes.Equal(dst.Bytes(), noise[offset:][:dst.Len()]), "%s: a READ succeeded with the wrong bytes", e.name)
}

// audit runs after the loops have ended.
func (e *end) audit() {
	w, p, err := e.w, e.pair, e.err()
	if e == p.client && p.err != nil {
		w.check(bracketed, e.opens.Load()+e.closes.Load() == 0, "%v: a failed dial ran callbacks", e)
		return
	}
	if e.conn.Load() == nil {
		w.check(bracketed, p.harmed.Load(), "%v: its peer connected, and it got no callback", e)
		return
	}
	w.check(bracketed, e.closes.Load() == 1, "%v: OnClose ran %d times", e, e.closes.Load())
	w.check(bracketed, e.opens.Load() == 1 || err != nil, "%v: it ended well without opening", e)
	w.check(answered, e.outstanding.Load() == 0, "%v: %d results never came", e, e.outstanding.Load())
	w.check(isolated, err != nil || !e.crashed.Load(), "%v: it ended well despite a panic", e)

	// A raw close delivers only the closer's messages, and so may reset an end that was still sending.
	if !p.harmed.Load() {
		w.check(isolated, err == nil || p.config.Raw && errors.Is(err, qpactor.ErrReset), "%v: it failed for no reason", e)
	}
	complete := err == nil && !p.config.Raw || !p.harmed.Load() && e.peer.closed && !e.closed && e.peer.err() == nil && p.config.Raw
	sent, replied := e.peer.sent.Load(), e.peer.replied.Load()
	w.check(intact, !complete || e.got.Load() == sent && e.gotReplies.Load() == replied,
		"%v: it ended well with %d of %d messages and %d of %d replies", e, e.got.Load(), sent, e.gotReplies.Load(), replied)
	noticed, announced := e.noticed.Load(), e.peer.announced.Load()
	w.check(intact, noticed <= announced && (!complete || noticed == announced), "%v: it was told of %d WRITEs, and %d were made", e, noticed, announced)
}

// opened returns the connection once it is open, or nil if it may never be.
func (e *end) opened() *qpactor.Conn {
	if e.pair.healthy() {
		e.w.await(bracketed, func() bool { return e.opens.Load() > 0 }, "%v never opened", e)
	}
	return e.conn.Load()
}

const briefly = 200 * time.Microsecond
