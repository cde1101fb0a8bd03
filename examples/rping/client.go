package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// client only names its memory. The server moves the bytes.
type client struct {
	options
	source, sink *qpactor.Region
	round        int
	// sinkOffered tells which of a round's two go-aheads is due.
	sinkOffered bool
	closed      chan error
}

func ping(l *loop.Loop, address string, config qpactor.Config, o options) (err error) {
	if o.from != "" {
		if config.LocalAddr, err = netip.ParseAddr(o.from); err != nil {
			return fmt.Errorf("-I: %w", err)
		}
	}
	cl := &client{options: o, closed: make(chan error, 1)}
	_, err = qpactor.Dial(context.Background(), l, address, config,
		qpactor.Handler{OnOpen: cl.onOpen, OnMessage: cl.onGoAhead, OnClose: cl.onClose})
	if err != nil {
		return err
	}
	return <-cl.closed
}

func (cl *client) onOpen(c *qpactor.Conn) {
	var err error
	if cl.source, err = c.Memory().Expose(cl.size, qpactor.AllowRead); err == nil {
		cl.sink, err = c.Memory().Expose(cl.size, qpactor.AllowWrite)
	}
	if err == nil {
		err = cl.beginRound(c)
	}
	if err != nil {
		c.Abort(err)
	}
}

func (cl *client) beginRound(c *qpactor.Conn) error {
	const first, letters = 'A', 'z' - 'A' + 1
	ping := cl.source.Bytes()
	n := copy(ping, fmt.Sprintf("rdma-ping-%d: ", cl.round))
	for i := range ping[n:] {
		ping[n+i] = byte(first + (cl.round+i)%letters)
	}
	ping[len(ping)-1] = 0
	cl.sinkOffered = false
	return c.Send(encode(cl.source.Remote()))
}

func (cl *client) onGoAhead(c *qpactor.Conn, m qpactor.Message) {
	err := checkLength(m.Data)
	switch {
	case err != nil:
	case cl.sinkOffered:
		err = cl.endRound(c)
	default:
		cl.sinkOffered = true
		err = c.Send(encode(cl.sink.Remote()))
	}
	if err != nil {
		c.Abort(err)
	}
}

func (cl *client) endRound(c *qpactor.Conn) error {
	if cl.validate && !bytes.Equal(cl.sink.Bytes(), cl.source.Bytes()) {
		return fmt.Errorf("data mismatch in ping %d", cl.round)
	}
	if cl.verbose {
		fmt.Println("ping data:", text(cl.sink.Bytes()))
	}
	if cl.round++; cl.round == cl.count {
		return c.Close()
	}
	return cl.beginRound(c)
}

func (cl *client) onClose(_ *qpactor.Conn, err error) {
	fmt.Fprintln(os.Stderr, "client DISCONNECT EVENT...")
	if err == nil && (cl.count == 0 || cl.round < cl.count) {
		err = fmt.Errorf("the server disconnected after %d pings", cl.round)
	}
	for _, region := range []*qpactor.Region{cl.source, cl.sink} {
		if region != nil {
			err = errors.Join(err, region.Close())
		}
	}
	cl.closed <- err
}
