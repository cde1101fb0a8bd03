package busy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
	"github.com/rdmaloop/rdmaloop/rpc"
)

const echoSize = 4 << 20

var errWrongEcho = errors.New("the echo differs from the message")

// echoer is an echo server and its client, on one of the interfaces that users call.
type echoer interface {
	listen(l *loop.Loop) (address string, server io.Closer, err error)
	dial(l *loop.Loop, address string) (echo func(message []byte) error, client io.Closer, err error)
}

var echoers = map[string]echoer{"tcp": streams{tcp: true}, "rdmanet": streams{}, "Send": messages{}, "rpc": calls{}}

func compare(message, echo []byte) error {
	if !bytes.Equal(message, echo) {
		return errWrongEcho
	}
	return nil
}

type messages struct{}

func (messages) listen(l *loop.Loop) (string, io.Closer, error) {
	ln, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if err := c.Send(m.Data); err != nil {
				c.Abort(err)
			}
		},
	})
	if err != nil {
		return "", nil, err
	}
	return ln.Addr().String(), ln, nil
}

func (messages) dial(l *loop.Loop, address string) (func([]byte) error, io.Closer, error) {
	echoes := make(chan qpactor.Buffer, 1)
	c, err := qpactor.Dial(context.Background(), l, address, qpactor.Config{}, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { echoes <- m.Retain() },
		OnClose:   func(*qpactor.Conn, error) { close(echoes) },
	})
	return func(message []byte) error {
		if err := c.Send(message); err != nil {
			return err
		}
		echo := <-echoes
		defer echo.Release()
		return compare(message, echo.Bytes())
	}, c, err
}

type calls struct{}

const echoMethod rpc.Method = 1

func (calls) listen(l *loop.Loop) (string, io.Closer, error) {
	server, err := rpc.NewServer(rpc.ServerConfig{})
	if err != nil {
		return "", nil, err
	}
	server.Handle(echoMethod, func(_ context.Context, call *rpc.Call) { _ = call.Reply(call.Body) }) // The caller hears of a failure.
	ln, err := server.Listen(l, testenv.ListenAddr())
	if err != nil {
		return "", nil, errors.Join(err, server.Close())
	}
	return ln.Addr().String(), server, nil
}

func (calls) dial(l *loop.Loop, address string) (func([]byte) error, io.Closer, error) {
	client, err := rpc.NewClient(l, rpc.ClientConfig{}, address)
	return func(message []byte) error {
		echo, err := client.Call(context.Background(), echoMethod, message)
		if err != nil {
			return err
		}
		return compare(message, echo)
	}, client, err
}

// streams sends each message whole, and its server reads all of one before it answers.
type streams struct{ tcp bool }

func (s streams) listen(l *loop.Loop) (string, io.Closer, error) {
	listen := (&rdmanet.ListenConfig{Loop: l}).Listen
	if s.tcp {
		listen = new(net.ListenConfig).Listen
	}
	ln, err := listen(context.Background(), "tcp", testenv.ListenAddr())
	if err != nil {
		return "", nil, err
	}
	go func() {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		defer conn.Close()
		for message := make([]byte, echoSize); err == nil; {
			if _, err = io.ReadFull(conn, message); err == nil {
				_, err = conn.Write(message)
			}
		}
	}()
	return ln.Addr().String(), ln, nil
}

func (s streams) dial(l *loop.Loop, address string) (func([]byte) error, io.Closer, error) {
	dial := (&rdmanet.Dialer{Loop: l}).Dial
	if s.tcp {
		dial = net.Dial
	}
	conn, err := dial("tcp", address)
	echo := make([]byte, echoSize)
	return func(message []byte) error {
		if _, err := conn.Write(message); err != nil {
			return err
		}
		if _, err := io.ReadFull(conn, echo); err != nil {
			return err
		}
		return compare(message, echo)
	}, conn, err
}
