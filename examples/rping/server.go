package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// session is the server's state for one client.
type session struct {
	// ping is held from a round's READ until its WRITE has completed.
	ping qpactor.Buffer
	// busy is set while either is under way, and read between them.
	busy, read bool
}

func serve(l *loop.Loop, address string, config qpactor.Config, o options) error {
	if !o.persistent {
		config.MaxConns = 1
	}
	closed := make(chan error, 1)
	listener, err := qpactor.Listen(l, address, config, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			var err error
			switch s := qpactor.State[session](c); {
			case s.busy:
				err = errors.New("the client did not wait for the go-ahead")
			case s.read:
				err = s.writeBack(c, m.Data)
			default:
				err = s.fetch(c, m.Data, o.verbose)
			}
			if err != nil {
				c.Abort(err)
			}
		},
		OnClose: func(c *qpactor.Conn, err error) {
			qpactor.State[session](c).ping.Release() // Between rounds there is none, which does no harm.
			fmt.Fprintln(os.Stderr, "server DISCONNECT EVENT...")
			if !o.persistent {
				select {
				case closed <- err:
				default: // Only the first client counts.
				}
			} else if err != nil {
				fmt.Fprintln(os.Stderr, "rping:", err)
			}
		},
	})
	if err != nil {
		return err
	}
	if o.port == 0 {
		fmt.Fprintln(os.Stderr, "rping: listening on", listener.Addr())
	}
	select {
	case err := <-closed:
		return err
	case <-listener.Done():
		return listener.Err()
	}
}

func (s *session) fetch(c *qpactor.Conn, message []byte, verbose bool) error {
	source, err := decode(message, qpactor.AllowRead)
	if err != nil {
		return err
	}
	if s.ping, err = c.Memory().NewReadBuffer(int(source.Length)); err != nil {
		return err
	}
	s.busy = true
	return c.ReadFunc(s.ping, source, 0, func(err error) {
		if err == nil && verbose {
			fmt.Println("server ping data:", text(s.ping.Bytes()))
		}
		s.goAhead(c, err)
	})
}

func (s *session) writeBack(c *qpactor.Conn, message []byte) error {
	sink, err := decode(message, qpactor.AllowWrite)
	if err != nil {
		return err
	}
	if end := bytes.IndexByte(s.ping.Bytes(), 0); end >= 0 {
		s.ping = s.ping.Slice(0, end+1)
	}
	s.busy = true
	return c.WriteFunc(sink, 0, s.ping, func(err error) {
		s.ping.Release()
		s.goAhead(c, err)
	})
}

// goAhead ends the READ or WRITE whose result is err.
func (s *session) goAhead(c *qpactor.Conn, err error) {
	s.busy, s.read = false, !s.read
	if err == nil {
		err = c.Send(make([]byte, messageSize))
	}
	if err != nil {
		c.Abort(err)
	}
}
