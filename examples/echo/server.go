package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// echo is the whole of the server's logic. Send copies the bytes, so it is safe to pass it m.Data,
// which is valid only until OnMessage returns.
var echo = qpactor.Handler{
	OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		if err := c.Send(m.Data); err != nil {
			c.Abort(err)
		}
	},
}

// serve echoes at address until the process is interrupted or the listener fails.
func serve(l *loop.Loop, address string, config qpactor.Config) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	listener, err := qpactor.Listen(l, address, config, echo)
	if err != nil {
		return err
	}
	fmt.Println("listening", listener.Addr())
	select {
	case <-ctx.Done():
		return nil
	case <-listener.Done():
		return listener.Err()
	}
}
