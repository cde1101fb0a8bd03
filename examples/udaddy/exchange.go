package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// exchange is one run of the program. The callbacks, in callbacks.go, move the datagrams and count
// them. The main goroutine waits for the counts, and begins each step when the previous step is
// done.
type exchange struct {
	options
	loop    *loop.Loop
	payload []byte

	// fail ends ctx with the run's first failure, which ends any wait.
	ctx  context.Context
	fail context.CancelCauseFunc

	opened, received, flushed *ctool.Counter

	mu        sync.Mutex
	accepted  int
	endpoints []*qpactor.Endpoint
}

func run(o options) error {
	role := "client"
	if o.IsServer() {
		role = "server"
	}
	fmt.Println("udaddy: starting", role)
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()
	x := &exchange{
		options:  o,
		loop:     l,
		payload:  make([]byte, o.Size),
		opened:   ctool.NewCounter("QPs were set up"),
		received: ctool.NewCounter("datagrams arrived"),
		flushed:  ctool.NewCounter("QPs sent all their datagrams"),
	}
	x.ctx, x.fail = context.WithCancelCause(context.Background())
	defer x.fail(nil) // This only frees the context, after the run's result has been decided.

	address, from, err := o.Resolve(o.port)
	if err != nil {
		return err
	}
	config := qpactor.EndpointConfig{
		LocalAddr: from,
		Space:     cmevents.PortSpace(o.space),
		TOS:       uint8(o.TOS),
		// The server gives each request a QP of its own, and onRequest limits their number.
		PerRequest:   true,
		MaxEndpoints: -1,
	}
	config.RecvDepth, config.MailboxSize = o.DatagramQueues()
	if o.IsServer() {
		return x.runServer(address, config)
	}
	return x.runClient(address, config)
}

func (x *exchange) runClient(address string, config qpactor.EndpointConfig) error {
	fmt.Println("udaddy: connecting")
	for range x.Connections {
		e, err := qpactor.DialEndpoint(x.ctx, x.loop, address, config, x.handler())
		if err != nil {
			return err
		}
		if err := x.checkMTU(e.MTU()); err != nil {
			return err
		}
	}
	if err := x.opened.Wait(x.ctx, x.Connections, ctool.NoTimeout); err != nil {
		return err
	}
	if x.Messages() == 0 {
		return nil
	}

	fmt.Println("initiating data transfers")
	if err := x.sendAll(); err != nil {
		return err
	}
	if err := x.receiveAll(); err != nil {
		return err
	}
	fmt.Println("data transfers complete")
	return nil
}

func (x *exchange) runServer(address string, config qpactor.EndpointConfig) error {
	listener, err := qpactor.ListenEndpoints(x.loop, address, config, x.handler())
	if err != nil {
		return err
	}
	if strings.HasSuffix(address, ":0") {
		fmt.Fprintln(os.Stderr, "udaddy: listening on", listener.Addr())
	}
	// The first request may take any time to come, but the others should follow it promptly.
	if err := x.opened.Wait(x.ctx, 1, ctool.NoTimeout); err != nil {
		return err
	}
	if err := x.opened.Wait(x.ctx, x.Connections, x.Timeout); err != nil {
		return err
	}
	if x.Messages() == 0 {
		return nil
	}

	if err := x.receiveAll(); err != nil {
		return err
	}
	fmt.Println("sending replies")
	if err := x.sendAll(); err != nil {
		return err
	}
	fmt.Println("data transfers complete")
	return nil
}

func (x *exchange) checkMTU(mtu int) error {
	if x.Messages() == 0 || x.Size <= mtu {
		return nil
	}
	fmt.Printf("udaddy: message_size %d is larger than active mtu %d\n", x.Size, mtu)
	err := fmt.Errorf("a datagram must fit the MTU; use -S %d or less", mtu)
	return ctool.ExitError{Status: -int(syscall.EINVAL), Err: err}
}

func (x *exchange) receiveAll() error {
	fmt.Println("receiving data transfers")
	return x.received.Wait(x.ctx, x.Connections*x.Messages(), x.Timeout)
}

// sendAll starts every endpoint sending, and waits until all their datagrams have left.
func (x *exchange) sendAll() error {
	x.mu.Lock()
	endpoints := x.endpoints
	x.mu.Unlock()
	for _, e := range endpoints {
		if err := e.Do(func() { x.send(e) }); err != nil {
			return err
		}
	}
	return x.flushed.Wait(x.ctx, x.Connections, ctool.NoTimeout)
}
