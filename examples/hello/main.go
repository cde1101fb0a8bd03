// Hello is the smallest whole exchange: connect, one message each way, close.
//
//	hello -listen :7471
//	hello -dial HOST:7471
//
// It uses the raw protocol and messages of 16 bytes, so either side can be
// librdmacm's rdma_server or rdma_client instead.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const messageSize = 16

var config = qpactor.Config{Raw: true, MaxConns: 1, HandshakeTimeout: 10 * time.Second, IdleTimeout: 10 * time.Second}

func main() {
	listen := flag.String("listen", "", "answer one client at `host:port`")
	dial := flag.String("dial", "", "greet the server at `host:port`")
	flag.Parse()
	if (*listen == "") == (*dial == "") || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "usage: hello -listen host:port | -dial host:port")
		os.Exit(2)
	}
	if err := run(*listen, *dial); err != nil {
		fmt.Fprintln(os.Stderr, "hello:", err)
		os.Exit(1)
	}
}

func run(listen, dial string) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()

	closed := make(chan error, 1)
	handler := qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			if dial != "" {
				say(c, "hello, server")
			}
		},
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			fmt.Printf("%v says %q\n", c.RemoteAddr(), bytes.TrimRight(m.Data, "\x00"))
			if listen != "" {
				say(c, "hello, client")
			}
			_ = c.Close() // What was sent is still delivered, and OnClose tells how it went.
		},
		OnClose: func(c *qpactor.Conn, err error) {
			if err == nil && c.Stats().MessagesReceived == 0 {
				err = errors.New("the peer left without a word")
			}
			select {
			case closed <- err:
			default: // Only the first client counts.
			}
		},
	}

	if listen != "" {
		listener, err := qpactor.Listen(l, listen, config, handler)
		if err != nil {
			return err
		}
		fmt.Println("listening on", listener.Addr())
	} else if _, err := qpactor.Dial(context.Background(), l, dial, config, handler); err != nil {
		return err
	}
	return <-closed
}

func say(c *qpactor.Conn, text string) {
	var message [messageSize]byte
	copy(message[:], text)
	if err := c.Send(message[:]); err != nil {
		c.Abort(err)
	}
}
