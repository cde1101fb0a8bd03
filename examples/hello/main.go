// Hello is the smallest whole exchange: it connects, sends one message each way, and closes.
//
//	hello -listen :7471
//	hello -dial HOST:7471
//
// It uses the raw protocol and messages of 16 bytes, so librdmacm's rdma_server or rdma_client can
// take the place of either side.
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

var config = qpactor.Config{
	Raw:              true,
	MaxConns:         1,
	HandshakeTimeout: 10 * time.Second,
	IdleTimeout:      10 * time.Second,
}

func main() {
	listen := flag.String("listen", "", "answer one client at `host:port`")
	dial := flag.String("dial", "", "greet the server at `host:port`")
	flag.Parse()
	isServer := *listen != ""
	isClient := *dial != ""
	if isServer == isClient || flag.NArg() > 0 {
		fmt.Fprintln(os.Stderr, "usage: hello -listen host:port | -dial host:port")
		os.Exit(2)
	}

	var err error
	if isServer {
		err = runServer(*listen)
	} else {
		err = runClient(*dial)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "hello:", err)
		os.Exit(1)
	}
}

// runServer answers one client, and returns when that client's connection has ended.
func runServer(address string) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()

	done := make(chan error, 1)
	listener, err := qpactor.Listen(l, address, config, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			show(c, m)
			say(c, "hello, client")
			_ = c.Close() // The answer is still delivered, and OnClose reports any failure.
		},
		OnClose: func(c *qpactor.Conn, err error) {
			select {
			case done <- outcome(c, err):
			default: // Only the first client counts.
			}
		},
	})
	if err != nil {
		return err
	}
	fmt.Println("listening on", listener.Addr())
	return <-done
}

// runClient greets the server, and returns when the connection has ended.
func runClient(address string) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()

	done := make(chan error, 1)
	_, err = qpactor.Dial(context.Background(), l, address, config, qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			say(c, "hello, server")
		},
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			show(c, m)
			_ = c.Close() // OnClose reports any failure.
		},
		OnClose: func(c *qpactor.Conn, err error) {
			done <- outcome(c, err)
		},
	})
	if err != nil {
		return err
	}
	return <-done
}

// say sends text, padded with zeros to the size that the C programs expect.
func say(c *qpactor.Conn, text string) {
	message := make([]byte, messageSize)
	copy(message, text)
	if err := c.Send(message); err != nil {
		c.Abort(err)
	}
}

// show prints a message without its padding.
func show(c *qpactor.Conn, m qpactor.Message) {
	fmt.Printf("%v says %q\n", c.RemoteAddr(), bytes.TrimRight(m.Data, "\x00"))
}

// outcome says how the exchange went, given the error that OnClose got. That error is nil after a
// graceful close, even if the peer never sent its message.
func outcome(c *qpactor.Conn, err error) error {
	heardPeer := c.Stats().MessagesReceived > 0
	if err == nil && !heardPeer {
		return errors.New("the peer left without a word")
	}
	if heardPeer && errors.Is(err, qpactor.ErrReset) {
		// rdma_client disconnects as soon as it has the answer, which can be before its device has
		// acknowledged the answer.
		fmt.Fprintln(os.Stderr, "hello: warning:", err)
		return nil
	}
	return err
}
