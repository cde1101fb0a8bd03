package main

import (
	"context"
	"errors"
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

// exchange is one run. Callbacks move the datagrams and count; the main goroutine prints each step.
type exchange struct {
	options
	loop    *loop.Loop
	ctx     context.Context
	fail    context.CancelCauseFunc
	payload []byte

	opened, received, flushed *ctool.Counter

	mu        sync.Mutex
	accepted  int
	endpoints []*qpactor.Endpoint
}

// node is one endpoint's part, which only its callbacks touch.
type node struct {
	peer           qpactor.Peer
	sent, received int
}

func run(o options) error {
	role := "server"
	if o.Server != "" {
		role = "client"
	}
	fmt.Println("udaddy: starting", role)
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()
	x := &exchange{
		options: o, loop: l, payload: make([]byte, o.Size),
		opened:   ctool.NewCounter("QPs were set up"),
		received: ctool.NewCounter("datagrams arrived"),
		flushed:  ctool.NewCounter("QPs sent all their datagrams"),
	}
	x.ctx, x.fail = context.WithCancelCause(context.Background())
	defer x.fail(nil)

	address, from, err := o.Resolve(o.port)
	if err != nil {
		return err
	}
	config := qpactor.EndpointConfig{
		LocalAddr: from, Space: cmevents.PortSpace(o.space), TOS: uint8(o.TOS), PerRequest: true, MaxEndpoints: -1,
		// The peer sends all its datagrams at once.
		RecvDepth: min(max(o.Messages(), 16), 8192), MailboxSize: max(o.Messages(), 1),
	}
	handler := qpactor.EndpointHandler{
		OnRequest: x.onRequest, OnOpen: x.onOpen, OnDatagram: x.onDatagram, OnWritable: x.send,
		OnClose: func(_ *qpactor.Endpoint, err error) { x.fail(err) },
	}
	if o.Server != "" {
		return x.client(address, config, handler)
	}
	return x.server(address, config, handler)
}

func (x *exchange) client(address string, config qpactor.EndpointConfig, handler qpactor.EndpointHandler) error {
	fmt.Println("udaddy: connecting")
	for range x.Connections {
		e, err := qpactor.DialEndpoint(x.ctx, x.loop, address, config, handler)
		if err != nil {
			return err
		}
		if err := x.checkMTU(e.MTU()); err != nil {
			return err
		}
	}
	if err := x.opened.Wait(x.ctx, x.Connections, 0); err != nil || x.Messages() == 0 {
		return err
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

func (x *exchange) server(address string, config qpactor.EndpointConfig, handler qpactor.EndpointHandler) error {
	listener, err := qpactor.ListenEndpoints(x.loop, address, config, handler)
	if err != nil {
		return err
	}
	if strings.HasSuffix(address, ":0") {
		fmt.Fprintln(os.Stderr, "udaddy: listening on", listener.Addr())
	}
	// The first client may take any time to come.
	if err := x.opened.Wait(x.ctx, 1, 0); err != nil {
		return err
	}
	if err := x.opened.Wait(x.ctx, x.Connections, x.Timeout); err != nil || x.Messages() == 0 {
		return err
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
	return ctool.Exit{Status: -int(syscall.EINVAL), Err: fmt.Errorf("a datagram must fit the MTU; use -S %d or less", mtu)}
}

func (x *exchange) receiveAll() error {
	fmt.Println("receiving data transfers")
	return x.received.Wait(x.ctx, x.Connections*x.Messages(), x.Timeout)
}

func (x *exchange) sendAll() error {
	x.mu.Lock()
	endpoints := x.endpoints
	x.mu.Unlock()
	for _, e := range endpoints {
		if err := e.Do(func() { x.send(e) }); err != nil {
			return err
		}
	}
	return x.flushed.Wait(x.ctx, x.Connections, 0)
}

// onRequest rejects by not accepting.
func (x *exchange) onRequest(r *qpactor.EndpointRequest) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.accepted == x.Connections {
		return
	}
	err := x.checkMTU(r.MTU())
	if err == nil {
		_, err = r.Accept(nil)
	}
	if err != nil {
		fmt.Println("udaddy: failing connection request")
		x.fail(err)
		return
	}
	x.accepted++
}

func (x *exchange) onOpen(e *qpactor.Endpoint) {
	qpactor.EndpointState[node](e).peer = e.Peer()
	x.mu.Lock()
	defer x.mu.Unlock()
	x.endpoints = append(x.endpoints, e)
	x.opened.Add()
}

func (x *exchange) onDatagram(e *qpactor.Endpoint, d qpactor.Datagram) {
	n := qpactor.EndpointState[node](e)
	if x.Server == "" && n.received == 0 {
		// The C tool is answered at the QP that its immediate data names.
		if n.peer = d.From; d.HasImmediate {
			n.peer.QPNumber = d.Immediate
		}
	}
	if n.received++; n.received <= x.Messages() {
		x.received.Add()
	}
}

// send goes on until the queue is full, and OnWritable then calls it again.
func (x *exchange) send(e *qpactor.Endpoint) {
	n, number := qpactor.EndpointState[node](e), e.QPNumber()
	for ; n.sent < x.Messages(); n.sent++ {
		if err := e.SendImmediate(n.peer, x.payload, number); err != nil {
			x.failUnlessBlocked(err)
			return
		}
	}
	x.failUnlessBlocked(e.FlushFunc(func(err error) {
		x.failUnlessBlocked(err)
		x.flushed.Add()
	}))
}

func (x *exchange) failUnlessBlocked(err error) {
	if err != nil && !errors.Is(err, qpactor.ErrWouldBlock) {
		x.fail(err)
	}
}
