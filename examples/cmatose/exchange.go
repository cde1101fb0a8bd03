package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// exchange is one run of the program. The callbacks, in callbacks.go, move the messages and count
// them. The main goroutine waits for the counts, and begins each step when the previous step is
// done.
type exchange struct {
	options
	loop    *loop.Loop
	message []byte

	// mu guards conns until all the connections have opened. After that conns does not change.
	mu    sync.Mutex
	conns []*qpactor.Conn

	// fail ends ctx with the run's first failure, which ends any wait.
	ctx  context.Context
	fail context.CancelCauseFunc

	requested, opened, flushed, received, closed *ctool.Counter
}

func run(o options) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()
	x := &exchange{
		options:   o,
		loop:      l,
		message:   make([]byte, o.Size),
		requested: ctool.NewCounter("requests came"),
		opened:    ctool.NewCounter("connections opened"),
		flushed:   ctool.NewCounter("connections finished sending"),
		received:  ctool.NewCounter("messages arrived"),
		closed:    ctool.NewCounter("connections closed"),
	}
	x.ctx, x.fail = context.WithCancelCause(context.Background())
	defer x.fail(nil) // This only frees the context, after the run's result has been decided.
	if o.IsServer() {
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
	go func() {
		<-listener.Done()
		x.fail(listener.Err())
	}()
	if err := x.opened.Wait(x.ctx, x.Connections, ctool.NoTimeout); err != nil {
		return err
	}

	if x.Messages() > 0 {
		fmt.Println("initiating data transfers")
		x.startSending()
		fmt.Println("completing sends")
		if err := x.flushed.Wait(x.ctx, x.Connections, x.Timeout); err != nil {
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
		_ = c.Close() // OnClose reports any failure.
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
	// The server disconnects once it has every reply. OnClose reports unconfirmed replies.
	return x.closed.Wait(x.ctx, x.Connections, x.Timeout)
}

func (x *exchange) startSending() {
	for _, c := range x.conns {
		// Do fails only if the connection has ended, and then OnClose reports why.
		_ = c.Do(func() { x.send(c) })
	}
}

func (x *exchange) awaitMessages() error {
	fmt.Println("receiving data transfers")
	return x.received.Wait(x.ctx, x.Connections*x.Messages(), x.Timeout)
}

// migrateIDs moves each connection's id to a new event channel, if -m asks for that.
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
		err := c.ID().Migrate(channel)
		// A quick server may already have ended some of a client's connections.
		if err != nil && !errors.Is(err, net.ErrClosed) {
			return err
		}
	}
	return nil
}
