package main

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// connState counts one connection's messages. Only that connection's callbacks touch it.
type connState struct{ sent, received int }

func (x *exchange) handler() qpactor.Handler {
	return qpactor.Handler{
		OnRequest:  x.onRequest,
		OnOpen:     x.onOpen,
		OnMessage:  x.onMessage,
		OnWritable: x.send,
		OnClose:    x.onClose,
	}
}

// onRequest accepts the first -c requests. The library rejects a request that is left unanswered.
func (x *exchange) onRequest(r *qpactor.Request) {
	number := x.requested.Add()
	if number <= x.Connections {
		if _, err := r.Accept(nil); err != nil {
			x.fail(err)
		}
		return
	}
	// One request too many fails the run only while the connections are still being set up.
	if x.opened.Count() < x.Connections {
		fmt.Println("cmatose: failing connection request")
		err := fmt.Errorf("more than %d connections were asked for; use the same -c on both sides", x.Connections)
		x.fail(ctool.ExitError{Status: -int(syscall.ENOMEM), Err: err})
	}
}

func (x *exchange) onOpen(c *qpactor.Conn) {
	x.mu.Lock()
	x.conns = append(x.conns, c)
	x.mu.Unlock()
	x.opened.Add()
}

func (x *exchange) onMessage(c *qpactor.Conn, _ qpactor.Message) {
	state := qpactor.State[connState](c)
	state.received++
	if state.received > x.Messages() {
		c.Abort(fmt.Errorf("more than %d messages came; use the same -C on both sides", x.Messages()))
		return
	}
	x.received.Add()
}

func (x *exchange) onClose(c *qpactor.Conn, err error) {
	state := qpactor.State[connState](c)
	unfinished := state.sent < x.Messages() || state.received < x.Messages()
	if err == nil && unfinished {
		err = fmt.Errorf("%v disconnected early: of %d messages each way, %d were sent and %d received",
			c.RemoteAddr(), x.Messages(), state.sent, state.received)
	}
	switch {
	case !x.IsServer() && !unfinished && errors.Is(err, qpactor.ErrReset):
		// A server disconnects as soon as it has the last reply, which can be before its device has
		// acknowledged that reply. ucmatose's client does not wait for the acknowledgement either.
		fmt.Fprintln(os.Stderr, "cmatose: warning:", err)
	case err != nil:
		x.fail(err)
	}
	x.closed.Add()
}

// send queues the connection's remaining messages. If the send queue fills up it returns, and the
// library calls it again, as OnWritable, when there is room.
func (x *exchange) send(c *qpactor.Conn) {
	state := qpactor.State[connState](c)
	for state.sent < x.Messages() {
		err := c.Send(x.message)
		if errors.Is(err, qpactor.ErrWouldBlock) {
			return
		}
		if err != nil {
			c.Abort(err)
			return
		}
		state.sent++
	}
	// A flush fails only with its connection, and OnClose then reports the cause.
	_ = c.FlushFunc(func(err error) {
		if err == nil {
			x.flushed.Add()
		}
	})
}
