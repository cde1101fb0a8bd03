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

// client only tells the server where its memory is. The server moves all the bytes, and after each
// READ or WRITE sends a go-ahead, which is a message that tells the client to go on. One ping, with
// its READ and its WRITE, is called a round.
type client struct {
	options
	// The server READs each ping from source, and WRITEs it back to sink.
	source, sink *qpactor.Region
	round        int
	// sinkOffered is set once this round's sink has been described to the server. The next go-ahead
	// then ends the round.
	sinkOffered bool
	done        chan error
}

func runClient(l *loop.Loop, o options) error {
	config := o.config()
	if o.from != "" {
		from, err := netip.ParseAddr(o.from)
		if err != nil {
			return fmt.Errorf("-I: %w", err)
		}
		config.LocalAddr = from
	}
	cl := &client{options: o, done: make(chan error, 1)}
	handler := qpactor.Handler{OnOpen: cl.onOpen, OnMessage: cl.onMessage, OnClose: cl.onClose}
	if _, err := qpactor.Dial(context.Background(), l, o.address(), config, handler); err != nil {
		return err
	}
	return <-cl.done
}

func (cl *client) onOpen(c *qpactor.Conn) {
	if err := cl.start(c); err != nil {
		c.Abort(err)
	}
}

func (cl *client) start(c *qpactor.Conn) (err error) {
	cl.source, err = c.Memory().Expose(cl.size, qpactor.AllowRead)
	if err != nil {
		return err
	}
	cl.sink, err = c.Memory().Expose(cl.size, qpactor.AllowWrite)
	if err != nil {
		return err
	}
	return cl.beginRound(c)
}

func (cl *client) beginRound(c *qpactor.Conn) error {
	fillPing(cl.source.Bytes(), cl.round)
	cl.sinkOffered = false
	return c.Send(encodeRemote(cl.source.Remote()))
}

func (cl *client) onMessage(c *qpactor.Conn, m qpactor.Message) {
	if err := cl.takeGoAhead(c, m.Data); err != nil {
		c.Abort(err)
	}
}

// takeGoAhead answers the server's word that it has finished a round's READ, or its WRITE.
func (cl *client) takeGoAhead(c *qpactor.Conn, message []byte) error {
	if err := checkLength(message); err != nil {
		return err
	}
	if cl.sinkOffered {
		return cl.endRound(c)
	}
	cl.sinkOffered = true
	return c.Send(encodeRemote(cl.sink.Remote()))
}

func (cl *client) endRound(c *qpactor.Conn) error {
	if cl.validate && !bytes.Equal(cl.sink.Bytes(), cl.source.Bytes()) {
		return fmt.Errorf("data mismatch in ping %d", cl.round)
	}
	if cl.verbose {
		fmt.Println("ping data:", printable(cl.sink.Bytes()))
	}
	cl.round++
	if cl.finished() {
		return c.Close()
	}
	return cl.beginRound(c)
}

// finished reports whether all the rounds are done. With a count of 0 they never are.
func (cl *client) finished() bool { return cl.count > 0 && cl.round >= cl.count }

func (cl *client) onClose(_ *qpactor.Conn, err error) {
	fmt.Fprintln(os.Stderr, "client DISCONNECT EVENT...")
	if err == nil && !cl.finished() {
		err = fmt.Errorf("the server disconnected after %d pings", cl.round)
	}
	for _, region := range []*qpactor.Region{cl.source, cl.sink} {
		if region != nil {
			err = errors.Join(err, region.Close())
		}
	}
	cl.done <- err
}
