package main

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
)

// exchange is one run of the program. The callbacks, in member.go, move the datagrams and count
// them. The main goroutine waits for the counts, and begins each step when the previous step is
// done.
type exchange struct {
	options
	loop    *loop.Loop
	payload []byte
	members []*member

	// fail ends ctx with the run's first failure, which ends any wait.
	ctx  context.Context
	fail context.CancelCauseFunc

	joined, received, flushed *ctool.Counter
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
	// Closing the loop also leaves the group.
	defer l.Close()
	x := &exchange{
		options:  o,
		loop:     l,
		payload:  make([]byte, o.Size),
		joined:   ctool.NewCounter("QPs joined"),
		received: ctool.NewCounter("datagrams arrived"),
		flushed:  ctool.NewCounter("QPs sent all their datagrams"),
	}
	x.ctx, x.fail = context.WithCancelCause(context.Background())
	defer x.fail(nil) // This only frees the context, after the run's result has been decided.

	if err := x.joinAll(); err != nil {
		return err
	}
	if o.Messages() == 0 {
		return nil
	}
	if o.sender {
		err = x.sendAll()
	} else {
		err = x.receiveAll()
	}
	if err != nil {
		return err
	}
	fmt.Println("data transfers complete")
	return nil
}

// joinAll opens -c QPs, and waits until all of them have joined the group.
func (x *exchange) joinAll() error {
	group, err := lookUp(x.ctx, x.group)
	if err != nil {
		return err
	}
	local, err := x.localAddr(group)
	if err != nil {
		return err
	}
	config := mcast.Config{LocalAddr: local, Space: cmevents.PortSpace(x.space), IgnoreOwn: x.ignoreOwn}
	if !x.sender {
		config.RecvDepth, config.MailboxSize = x.DatagramQueues()
	}

	fmt.Println("mckey: joining")
	for range x.Connections {
		if err := x.addMember(config, group); err != nil {
			return err
		}
	}
	return x.joined.Wait(x.ctx, x.Connections, ctool.NoTimeout)
}

// localAddr returns the address that -b gave, or else the one that leads to the group.
func (x *exchange) localAddr(group netip.Addr) (netip.Addr, error) {
	switch {
	case x.bind != "":
		return lookUp(x.ctx, x.bind)
	case group.IsMulticast():
		return sourceFor(x.ctx, x.loop.Provider(), group)
	default:
		return netip.Addr{}, nil
	}
}

// addMember opens one QP, and starts its join.
func (x *exchange) addMember(config mcast.Config, group netip.Addr) error {
	m := &member{run: x}
	e, err := mcast.Open(x.loop, config, m.handler())
	if err != nil {
		return err
	}
	m.endpoint = e
	mtu := e.MTU()
	if x.Messages() > 0 && x.Size > mtu {
		fmt.Printf("mckey: message_size %d is larger than active mtu %d\n", x.Size, mtu)
		return fmt.Errorf("a datagram must fit the MTU; use -S %d or less", mtu)
	}
	x.members = append(x.members, m)
	return e.JoinFunc(group.String(), mcast.JoinConfig{SendOnly: x.sendOnly}, m.onJoin)
}

// sendAll starts every member sending, and waits until all their datagrams have left.
func (x *exchange) sendAll() error {
	time.Sleep(x.delay)
	fmt.Println("initiating data transfers")
	for _, m := range x.members {
		if err := m.endpoint.Do(func() { m.send(m.endpoint) }); err != nil {
			return err
		}
	}
	return x.flushed.Wait(x.ctx, x.Connections, x.Timeout)
}

func (x *exchange) receiveAll() error {
	fmt.Println("receiving data transfers")
	return x.received.Wait(x.ctx, x.Connections*x.Messages(), x.Timeout)
}
