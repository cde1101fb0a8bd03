package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// phase is how far the server is in a round with one client. A round is one ping, and has two
// halves. In each half the client sends a message that describes a region, the server moves the
// text, and the server then sends a go-ahead, which is a message that tells the client to go on.
// The server READs the text from the first region, the source, and WRITEs it to the second, the
// sink.
type phase int

const (
	awaitingSource phase = iota
	reading
	awaitingSink
	writing
)

// session is the server's state for one client.
type session struct {
	phase phase
	// ping holds the text from the start of a round's READ until its WRITE has completed. Between
	// rounds it is the zero Buffer.
	ping qpactor.Buffer
}

type server struct {
	options
	// done is told how the first client's connection ended, unless the server is persistent.
	done chan error
}

func runServer(l *loop.Loop, o options) error {
	s := &server{options: o, done: make(chan error, 1)}
	config := o.config()
	if !o.persistent {
		config.MaxConns = 1
	}
	listener, err := qpactor.Listen(l, o.address(), config, qpactor.Handler{OnMessage: s.onMessage, OnClose: s.onClose})
	if err != nil {
		return err
	}
	if o.port == 0 {
		fmt.Fprintln(os.Stderr, "rping: listening on", listener.Addr())
	}
	select {
	case err := <-s.done:
		return err
	case <-listener.Done():
		return listener.Err()
	}
}

func (s *server) onMessage(c *qpactor.Conn, m qpactor.Message) {
	sess := qpactor.State[session](c)
	var err error
	switch sess.phase {
	case awaitingSource:
		err = sess.readPing(c, m.Data, s.verbose)
	case awaitingSink:
		err = sess.writePing(c, m.Data)
	default:
		err = errors.New("the client did not wait for the go-ahead")
	}
	if err != nil {
		c.Abort(err)
	}
}

func (s *server) onClose(c *qpactor.Conn, err error) {
	sess := qpactor.State[session](c)
	// A connection that ends during a round still holds its buffer. Releasing the zero Buffer does
	// nothing.
	sess.ping.Release()
	fmt.Fprintln(os.Stderr, "server DISCONNECT EVENT...")
	isAfterRound := sess.phase == awaitingSource && c.Stats().MessagesReceived > 0
	if isAfterRound && errors.Is(err, qpactor.ErrReset) {
		// The C client disconnects as soon as it has the last go-ahead, which can be before its
		// device has acknowledged that message.
		fmt.Fprintln(os.Stderr, "rping: warning:", err)
		err = nil
	}
	if s.persistent {
		if err != nil {
			fmt.Fprintln(os.Stderr, "rping:", err)
		}
		return
	}
	select {
	case s.done <- err:
	default: // Only the first client counts.
	}
}

// readPing starts a READ of the region that the client's message describes.
func (s *session) readPing(c *qpactor.Conn, message []byte, verbose bool) error {
	source, err := decodeRemote(message, qpactor.AllowRead)
	if err != nil {
		return err
	}
	s.ping, err = c.Memory().NewReadBuffer(int(source.Length))
	if err != nil {
		return err
	}
	s.phase = reading
	return c.ReadFunc(s.ping, source, 0, func(err error) {
		if err != nil {
			c.Abort(err)
			return
		}
		if verbose {
			fmt.Println("server ping data:", printable(s.ping.Bytes()))
		}
		s.phase = awaitingSink
		sendGoAhead(c)
	})
}

// writePing starts a WRITE of the text, up to and including its NUL, to the region that the
// client's message describes.
func (s *session) writePing(c *qpactor.Conn, message []byte) error {
	sink, err := decodeRemote(message, qpactor.AllowWrite)
	if err != nil {
		return err
	}
	if end := bytes.IndexByte(s.ping.Bytes(), 0); end >= 0 {
		s.ping = s.ping.Slice(0, end+1)
	}
	s.phase = writing
	return c.WriteFunc(sink, 0, s.ping, func(err error) {
		s.ping.Release()
		s.ping = qpactor.Buffer{}
		if err != nil {
			c.Abort(err)
			return
		}
		s.phase = awaitingSource
		sendGoAhead(c)
	})
}

func sendGoAhead(c *qpactor.Conn) {
	if err := c.Send(make([]byte, messageSize)); err != nil {
		c.Abort(err)
	}
}
