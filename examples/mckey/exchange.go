package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
)

// exchange is one run. Callbacks move the datagrams and count; the main goroutine prints each step.
type exchange struct {
	options
	ctx     context.Context
	fail    context.CancelCauseFunc
	payload []byte
	nodes   []*node

	joined, received, flushed *ctool.Counter
}

// node is one QP. Only its callbacks touch all but endpoint.
type node struct {
	*exchange
	endpoint        *mcast.Endpoint
	membership      *mcast.Group
	sent, delivered int
}

func run(o options) error {
	role := "server"
	if o.sender {
		role = "client"
	}
	fmt.Println("mckey: starting", role)
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	// This leaves the groups.
	defer l.Close()
	x := &exchange{
		options: o, payload: make([]byte, o.Size),
		joined:   ctool.NewCounter("QPs joined"),
		received: ctool.NewCounter("datagrams arrived"),
		flushed:  ctool.NewCounter("QPs sent all their datagrams"),
	}
	x.ctx, x.fail = context.WithCancelCause(context.Background())
	defer x.fail(nil)

	if err := x.join(l); err != nil || o.Messages() == 0 {
		return err
	}
	if o.sender {
		err = x.sendAll()
	} else {
		fmt.Println("receiving data transfers")
		err = x.received.Wait(x.ctx, o.Connections*o.Messages(), o.Timeout)
	}
	if err == nil {
		fmt.Println("data transfers complete")
	}
	return err
}

func (x *exchange) join(l *loop.Loop) error {
	group, err := lookUp(x.ctx, x.group)
	if err != nil {
		return err
	}
	config := mcast.Config{Space: cmevents.PortSpace(x.space), IgnoreOwn: x.ignoreOwn}
	if !x.sender {
		// Senders publish all their datagrams at once.
		config.RecvDepth, config.MailboxSize = min(max(x.Messages(), 16), 8192), max(x.Messages(), 1)
	}
	if x.bind != "" {
		config.LocalAddr, err = lookUp(x.ctx, x.bind)
	} else if group.IsMulticast() {
		config.LocalAddr, err = sourceFor(x.ctx, l.Provider(), group)
	}
	if err != nil {
		return err
	}
	mode := mcast.JoinConfig{SendOnly: x.sendOnly}

	fmt.Println("mckey: joining")
	for range x.Connections {
		n := &node{exchange: x}
		n.endpoint, err = mcast.Open(l, config, mcast.Handler{
			OnCMEvent: onCMEvent, OnDatagram: n.onDatagram, OnWritable: n.send,
			OnClose: func(_ *mcast.Endpoint, err error) { x.fail(err) },
		})
		if err != nil {
			return err
		}
		if mtu := n.endpoint.MTU(); x.Messages() > 0 && x.Size > mtu {
			fmt.Printf("mckey: message_size %d is larger than active mtu %d\n", x.Size, mtu)
			return fmt.Errorf("a datagram must fit the MTU; use -S %d or less", mtu)
		}
		if err := n.endpoint.JoinFunc(group.String(), mode, n.onJoin); err != nil {
			return err
		}
		x.nodes = append(x.nodes, n)
	}
	return x.joined.Wait(x.ctx, x.Connections, 0)
}

func (x *exchange) sendAll() error {
	time.Sleep(x.delay)
	fmt.Println("initiating data transfers")
	for _, n := range x.nodes {
		if err := n.endpoint.Do(func() { n.send(n.endpoint) }); err != nil {
			return err
		}
	}
	return x.flushed.Wait(x.ctx, x.Connections, x.Timeout)
}

func onCMEvent(_ *mcast.Endpoint, event cmevents.Event) {
	switch path := event.UD.Path; event.Type {
	case cmevents.EventMulticastJoin:
		fmt.Printf("mckey: joined dgid: %s mlid 0x%x sl %d\n", path.DestGID, path.DestLID, path.ServiceLevel)
	case cmevents.EventMulticastError:
		fmt.Printf("mckey: event: RDMA_CM_EVENT_MULTICAST_ERROR, status: %d\n", event.Status)
	case cmevents.EventAddrChange:
		fmt.Printf("mckey: event: RDMA_CM_EVENT_ADDR_CHANGE, status: %d\n", event.Status)
	default:
	}
}

func (n *node) onJoin(g *mcast.Group, err error) {
	n.failUnlessBlocked(err)
	n.membership = g
	n.joined.Add()
}

func (n *node) onDatagram(*mcast.Endpoint, mcast.Datagram) {
	if n.delivered++; n.delivered <= n.Messages() {
		n.received.Add()
	}
}

// send goes on until the queue is full, and OnWritable then calls it again.
func (n *node) send(e *mcast.Endpoint) {
	for number := e.QPNumber(); n.sent < n.Messages(); n.sent++ {
		if err := n.membership.PublishImmediate(n.payload, number); err != nil {
			n.failUnlessBlocked(err)
			return
		}
	}
	n.failUnlessBlocked(e.FlushFunc(func(err error) {
		n.failUnlessBlocked(err)
		n.flushed.Add()
	}))
}

func (x *exchange) failUnlessBlocked(err error) {
	if err != nil && !errors.Is(err, mcast.ErrWouldBlock) {
		x.fail(err)
	}
}
