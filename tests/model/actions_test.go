package model

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmatest"
)

// This file is what the driver can do to one end of a connection.

var (
	errPlanned  = errors.New("a planned abort")
	errNoMemory = errors.New("there was no memory to send from")
)

// send reports whether the message was accepted. It is gathered from parts of those origins, if there are any.
func (e *end) send(o order, size int, parts ...origin) bool {
	c := e.opened()
	if c == nil {
		return false
	}
	if e.pair.config.Raw {
		size = min(size, largestRaw)
	}
	data := message(o, e.sent.Load(), size)
	wasAwaiting := e.awaitsWritable.Swap(true)
	var err error
	if len(parts) > 0 {
		err = e.sendParts(data, parts)
	} else {
		err = c.Send(data)
	}
	if errors.Is(err, qpactor.ErrWouldBlock) {
		return false
	}
	e.awaitsWritable.CompareAndSwap(true, wasAwaiting && err != nil)
	e.excused(err, "a send")
	if err != nil {
		return false
	}
	e.sent.Add(1)
	// Each of the driver and the handler may pass its mark by one message.
	e.longest = max(e.longest, size)
	queued := c.Stats().QueuedBytes
	e.w.check(bounded, queued <= 5*highWater+e.longest+e.peer.longest+2*64, "%s: %d bytes are queued", e.name, queued)
	return true
}

// flood sends until the queue is full, or far more than it should hold.
func (e *end) flood(o order, size int) {
	for range 64 {
		if !e.send(o, size) {
			return
		}
	}
}

// drain waits until all that was sent on a healthy connection has arrived.
func (p *pair) drain() {
	if !p.healthy() {
		return
	}
	p.client.resume()
	p.server.resume()
	for _, e := range []*end{p.client, p.server} {
		p.w.await(intact, func() bool { return e.peer.got.Load() >= e.sent.Load() }, "%v: messages never arrived at %v", e, e.peer)
		p.w.await(bounded, func() bool { return !e.awaitsWritable.Load() }, "%v: no OnWritable followed ErrWouldBlock", e)
		p.w.await(answered, func() bool { return e.outstanding.Load() == 0 || e.endless.Load() }, "%v: results never came", e)
	}
}

// roundTrip reports whether a message was answered. The connection must have no other answer to come.
func (e *end) roundTrip(p promise) bool {
	before := e.gotReplies.Load()
	if !e.send(answer, 100) {
		return false
	}
	e.w.await(p, func() bool { return e.gotReplies.Load() > before || e.closes.Load() > 0 }, "%v: no answer from %v", e, e.peer)
	return e.gotReplies.Load() > before
}

// expose reports whether the end has a region for its peer to read.
func (e *end) expose() bool {
	if c := e.opened(); e.region == nil && c != nil && e.opens.Load() > 0 {
		region, err := c.Memory().Expose(regionSize, qpactor.AllowRead)
		e.excused(err, "exposing a region")
		if err != nil {
			return false
		}
		copy(region.Bytes(), noise)
		e.region = region
		e.remote.Store(new(region.Remote()))
		e.w.cleanups = append(e.w.cleanups, func() { _ = region.Close() })
	}
	return e.region != nil
}

// start runs an operation that has a callback, which must then run exactly once.
func (e *end) start(what string, begin func(done func(error)) error, ended func(error)) error {
	var results atomic.Int32
	var accepted = make(chan struct{})
	defer close(accepted)
	// OnClose must not see the count before it is known whether the operation was accepted.
	err := begin(e.w.sabotage.result(func(err error) {
		defer e.enter()()
		<-accepted
		if e.w.check(answered, results.Add(1) == 1, "%s: a second result of %s", e.name, what) {
			ended(err)
			e.outstanding.Add(-1)
		}
	}))
	if err == nil {
		e.outstanding.Add(1)
	} else if !errors.Is(err, qpactor.ErrWouldBlock) {
		e.excused(err, what)
	}
	return err
}

func (e *end) read(offset, size int) {
	c := e.opened()
	if c == nil || e.opens.Load() == 0 || !e.peer.expose() {
		return
	}
	dst, err := c.Memory().NewReadBuffer(size)
	e.excused(err, "getting a buffer")
	if err != nil {
		return
	}
	if e.start("a READ", func(done func(error)) error {
		return c.ReadFunc(dst, e.peer.region.Remote(), uint64(offset), done)
	}, func(err error) {
		e.readEnded(dst, offset, err)
		dst.Release()
	}) != nil {
		dst.Release()
	}
}

func (e *end) flush() {
	if c := e.opened(); c != nil {
		_ = e.start("a flush", c.FlushFunc, func(err error) { e.excused(err, "a flush") })
	}
}

// do hands the actor a func, which must run in its turn, and a timer, which may not.
func (e *end) do() {
	c, number := e.opened(), e.tasks
	if c == nil {
		return
	}
	c.AfterFunc(briefly, func() { e.enter()() })
	if e.start("Do", func(done func(error)) error { return c.Do(func() { done(nil) }) }, func(error) {
		e.w.check(serial, e.tasksRun.Add(1) == number+1, "%s: funcs ran out of order", e.name)
	}) == nil {
		e.tasks++
	}
}

// keepGoing gives the actor work that renews itself until it is refused, or a promise has been broken.
func (e *end) keepGoing(timers bool) {
	c := e.opened()
	if c == nil {
		return
	}
	e.endless.Store(true)
	var renew, tick func()
	renew = func() {
		if len(e.w.broken()) == 0 {
			_ = e.start("Do", func(done func(error)) error { return c.Do(func() { done(nil) }) }, func(error) { renew() })
		}
	}
	tick = func() {
		defer e.enter()()
		if len(e.w.broken()) == 0 {
			c.AfterFunc(0, tick)
			time.Sleep(briefly / 10)
		}
	}
	if !timers {
		renew()
		return
	}
	for range 4 {
		c.AfterFunc(0, tick)
	}
}

// migrate moves the end's id to one of two other channels of its loop.
func (e *end) migrate(index int) {
	c := e.opened()
	if c == nil || e.opens.Load() == 0 {
		return
	}
	channels, l := e.host.channels, c.Loop()
	for len(channels[l]) <= index {
		channel, err := l.NewChannel()
		e.excused(err, "making a channel")
		if err != nil {
			return
		}
		channels[l] = append(channels[l], channel)
	}
	e.excused(c.ID().Migrate(channels[l][index]), "a migration")
}

func (e *end) pause() {
	// On a connection that is ending, a pause would run into the peer's CloseTimeout.
	if c := e.opened(); c != nil && e.pair.healthy() {
		e.paused = true
		c.Pause()
	}
}

func (e *end) resume() {
	if e.paused {
		e.paused = false
		e.conn.Load().Resume()
	}
}

func (e *end) close() {
	if c := e.opened(); c != nil {
		e.peer.resume()
		e.closed = e.closed || !e.pair.closing.Swap(true) || e.peer.closed
		_ = c.Close()
	}
}

// harm does something to the end that ends its connection badly.
func (e *end) harm(how func(*qpactor.Conn)) {
	if c := e.opened(); c != nil {
		e.pair.harmed.Store(true)
		how(c)
	}
}

func (e *end) abort() {
	e.harm(func(c *qpactor.Conn) {
		e.aborted.Store(true)
		c.Abort(errPlanned)
	})
}

// abortOnPausedPeer leaves the peer with messages that must still come before its OnClose.
func (e *end) abortOnPausedPeer() {
	e.peer.pause()
	if e.send(keep, 100) && e.peer.paused && e.pair.healthy() {
		// A large message in front of it may get no turn during the pause.
		c, peer := e.conn.Load(), e.peer.conn.Load()
		e.w.await(intact, func() bool { return peer.Stats().Undelivered > 0 || c.Stats().Sending == qpactor.WaitCredits }, "nothing reached %v", e.peer)
	}
	e.abort()
}

// breakQP does nothing to an accepted connection that has no QP yet.
func (e *end) breakQP() { e.harm(func(c *qpactor.Conn) { _ = rdmatest.Break(c) }) }

// crashPeer makes the peer's handler panic. If all was well, that must be the cause that it ends with.
func (e *end) crashPeer() {
	e.pair.drain()
	wasHealthy, sent := e.pair.healthy(), false
	e.harm(func(*qpactor.Conn) { sent = e.send(crash, headerSize) })
	if sent && wasHealthy && e.w.await(isolated, func() bool { return e.peer.closes.Load() > 0 }, "%v outlived its panic", e.peer) {
		cause, ok := errors.AsType[*qpactor.PanicError](e.peer.err())
		e.w.check(bracketed, ok && cause.Value == plannedPanic, "%v: the cause is not its panic", e.peer)
	}
}

// blockPeer holds the peer's handler while meanwhile runs.
func (e *end) blockPeer(meanwhile func()) {
	e.pair.drain()
	if !e.pair.healthy() || !e.send(block, headerSize) {
		return
	}
	if !e.w.await(intact, e.peer.blocked.Load, "%v never got its message", e.peer) {
		// The message may only be late, and must not block its handler for good then.
		e.peer.openGate()
		return
	}
	meanwhile()
	e.peer.blocked.Store(false)
	e.peer.gate <- struct{}{}
}

// makePeerRead has the peer's handler wait for a READ.
func (e *end) makePeerRead() {
	// The READ queues behind the peer's messages, and those need this end's handler.
	e.pair.drain()
	if e.pair.healthy() && e.expose() && e.send(readBack, headerSize) {
		e.pair.drain()
		e.w.await(live, func() bool { return e.peer.inside.Load() == 0 }, "%v: its handler never returned", e.peer)
	}
}
