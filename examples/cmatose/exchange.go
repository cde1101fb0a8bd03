package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// exchange is one run. Callbacks do the work and count it; runServer or runClient begins each step when the last is done.
type exchange struct {
	options
	loop    *loop.Loop
	message []byte

	// mu guards conns until all have opened.
	mu    sync.Mutex
	conns []*qpactor.Conn

	// ctx ends with the first failure.
	ctx  context.Context
	fail context.CancelCauseFunc

	requested, opened, sent, received, closed *ctool.Counter
}

// tally is each connection's own state.
type tally struct{ sent, received int }

func run(o options) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()
	x := &exchange{
		options: o, loop: l, message: make([]byte, o.Size),
		requested: ctool.NewCounter("requests came"), opened: ctool.NewCounter("connections opened"),
		sent: ctool.NewCounter("connections finished sending"), received: ctool.NewCounter("messages arrived"),
		closed: ctool.NewCounter("connections closed"),
	}
	x.ctx, x.fail = context.WithCancelCause(context.Background())
	defer x.fail(nil)
	if o.Server == "" {
		return x.runServer()
	}
	return x.runClient()
}

func (x *exchange) runServer() error {
	fmt.Println("cmatose: starting server")
	address, _, err := x.Resolve(x.port)
	if err != nil {
		return err
	}
	listener, err := qpactor.Listen(x.loop, address, x.config(), x.handler())
	if err != nil {
		return err
	}
	if x.port == "0" {
		fmt.Fprintln(os.Stderr, "cmatose: listening on", listener.Addr())
	}
	go func() { <-listener.Done(); x.fail(listener.Err()) }()
	if err := x.opened.Wait(x.ctx, x.Connections, 0); err != nil {
		return err
	}

	if x.Messages() > 0 {
		fmt.Println("initiating data transfers")
		x.startSending()
		fmt.Println("completing sends")
		if err := x.sent.Wait(x.ctx, x.Connections, x.Timeout); err != nil {
			return err
		}
		if err := x.awaitMessages(); err != nil {
			return err
		}
		fmt.Println("data transfers complete")
	}
	if err := x.migrateIDs(); err != nil {
		return err
	}

	fmt.Println("cmatose: disconnecting")
	for _, c := range x.conns {
		_ = c.Close() // OnClose tells how it went.
	}
	if err := x.closed.Wait(x.ctx, x.Connections, x.Timeout); err != nil {
		return err
	}
	fmt.Println("disconnected")
	return nil
}

func (x *exchange) runClient() error {
	fmt.Println("cmatose: starting client")
	address, from, err := x.Resolve(x.port)
	if err != nil {
		return err
	}
	config := x.config()
	config.LocalAddr = from

	fmt.Println("cmatose: connecting")
	for range x.Connections {
		go func() {
			if _, err := qpactor.Dial(x.ctx, x.loop, address, config, x.handler()); err != nil {
				x.fail(err)
			}
		}()
	}
	if err := x.opened.Wait(x.ctx, x.Connections, x.Timeout); err != nil {
		return err
	}

	if x.Messages() > 0 {
		if err := x.awaitMessages(); err != nil {
			return err
		}
		fmt.Println("sending replies")
		x.startSending()
		fmt.Println("data transfers complete")
	}
	if err := x.migrateIDs(); err != nil {
		return err
	}
	// The server disconnects once it has every reply. A send that failed shows in OnClose.
	return x.closed.Wait(x.ctx, x.Connections, x.Timeout)
}

func (x *exchange) handler() qpactor.Handler {
	return qpactor.Handler{OnRequest: x.onRequest, OnOpen: x.onOpen, OnMessage: x.onMessage, OnWritable: x.send, OnClose: x.onClose}
}

// onRequest rejects a request by leaving it unanswered.
func (x *exchange) onRequest(r *qpactor.Request) {
	if x.requested.Add() <= x.Connections {
		if _, err := r.Accept(nil); err != nil {
			x.fail(err)
		}
	} else if x.opened.Count() < x.Connections {
		fmt.Println("cmatose: failing connection request")
		x.fail(ctool.Exit{Status: -int(syscall.ENOMEM), Err: fmt.Errorf("more than %d connections were asked for; use the same -c on both sides", x.Connections)})
	}
}

func (x *exchange) onOpen(c *qpactor.Conn) {
	x.mu.Lock()
	x.conns = append(x.conns, c)
	x.mu.Unlock()
	x.opened.Add()
}

func (x *exchange) onMessage(c *qpactor.Conn, _ qpactor.Message) {
	t := qpactor.State[tally](c)
	if t.received++; t.received > x.Messages() {
		c.Abort(fmt.Errorf("more than %d messages came; use the same -C on both sides", x.Messages()))
		return
	}
	x.received.Add()
}

func (x *exchange) onClose(c *qpactor.Conn, err error) {
	if t := qpactor.State[tally](c); err == nil && min(t.sent, t.received) < x.Messages() {
		err = fmt.Errorf("%v disconnected early: of %d messages each way, %d were sent and %d received", c.RemoteAddr(), x.Messages(), t.sent, t.received)
	}
	if err != nil {
		x.fail(err)
	}
	x.closed.Add()
}

func (x *exchange) startSending() {
	for _, c := range x.conns {
		_ = c.Do(func() { x.send(c) }) // It fails only on a connection that has ended, whose OnClose says why.
	}
}

// send queues as many messages as fit. It is also OnWritable, and so carries on when there is room.
func (x *exchange) send(c *qpactor.Conn) {
	for t := qpactor.State[tally](c); t.sent < x.Messages(); t.sent++ {
		if err := c.Send(x.message); errors.Is(err, qpactor.ErrWouldBlock) {
			return
		} else if err != nil {
			c.Abort(err)
			return
		}
	}
	// If the connection fails first, OnClose has the cause.
	_ = c.FlushFunc(func(err error) {
		if err == nil {
			x.sent.Add()
		}
	})
}

func (x *exchange) awaitMessages() error {
	fmt.Println("receiving data transfers")
	return x.received.Wait(x.ctx, x.Connections*x.Messages(), x.Timeout)
}

func (x *exchange) migrateIDs() error {
	if !x.migrate {
		return nil
	}
	fmt.Println("migrating to new event channel")
	channel, err := x.loop.NewChannel()
	if err != nil {
		return err
	}
	for _, c := range x.conns {
		// A quick server may already have ended some of a client's connections.
		if err := c.ID().Migrate(channel); err != nil && !errors.Is(err, net.ErrClosed) {
			return err
		}
	}
	return nil
}
