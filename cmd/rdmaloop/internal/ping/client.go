package ping

import (
	"context"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/session"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Client is a connection to a ping server. Its methods block, and are for one goroutine to call.
type Client struct {
	conn    *session.Conn
	timeout time.Duration
	// current is the measurement under way, or nil. Only the connection's callbacks touch it.
	current measurement
	// finished gets a value each time that a measurement succeeds.
	finished chan struct{}
}

// measurement is an exchange of messages that the client times. Its methods run in the
// connection's callbacks, so the times include no hand-off to another goroutine. An error from any
// of them aborts the connection.
type measurement interface {
	start() error
	onReply(reply []byte) (finished bool, err error)
	onWritable() error
}

// progressFunc is given the connection's counters at intervals during a measurement.
type progressFunc func(qpactor.ConnStats)

// NoProgress is the progress function for a measurement that shows no progress.
func NoProgress(qpactor.ConnStats) {}

// Dial connects to the ping server at address. The timeout limits the dial, the close, and how
// long a measurement may go without a message in either direction.
func Dial(ctx context.Context, l *loop.Loop, address string, timeout time.Duration) (*Client, error) {
	ctx, cancel := session.WithTimeout(ctx, timeout)
	defer cancel()
	c := &Client{timeout: timeout, finished: make(chan struct{}, 1)}
	config := qpactor.Config{PrivateData: []byte(hello), MaxMessageSize: MaxMessageSize, CloseTimeout: timeout}
	handler := qpactor.Handler{OnMessage: c.onMessage, OnWritable: c.onWritable}
	conn, err := service.Dial(ctx, l, address, config, handler)
	if err != nil {
		return nil, err
	}
	c.conn = conn
	return c, nil
}

// Close closes the connection gracefully, and waits for it to end.
func (c *Client) Close() error {
	return c.conn.Shutdown(context.Background()) // Config.CloseTimeout limits the wait.
}

func (c *Client) onMessage(conn *qpactor.Conn, m qpactor.Message) {
	if c.current == nil {
		conn.Abort(session.ErrUnexpectedMessage)
		return
	}
	finished, err := c.current.onReply(m.Data)
	if err != nil {
		conn.Abort(err)
		return
	}
	if finished {
		c.current = nil
		c.finished <- struct{}{}
	}
}

func (c *Client) onWritable(conn *qpactor.Conn) {
	if c.current == nil {
		return
	}
	if err := c.current.onWritable(); err != nil {
		conn.Abort(err)
	}
}

// measure starts m, and waits until it has finished or failed. No callback touches m after measure
// has returned.
func (c *Client) measure(ctx context.Context, m measurement, progress progressFunc) error {
	// Do fails only on a connection that is ending, which the loop below reports.
	_ = c.conn.Do(func() {
		c.current = m
		if err := m.start(); err != nil {
			c.conn.Abort(err)
		}
	})
	ticker := time.NewTicker(console.RedrawInterval)
	defer ticker.Stop()
	var lastCount uint64
	lastMessage := time.Now()
	for {
		select {
		case <-c.finished:
			return nil
		case <-c.conn.Ended():
			return c.conn.EarlyEnd()
		case <-ctx.Done():
			return c.giveUp(context.Cause(ctx))
		case <-ticker.C:
		}
		stats := c.conn.Stats()
		count := stats.MessagesSent + stats.MessagesReceived
		if count != lastCount {
			lastCount = count
			lastMessage = time.Now()
		} else if time.Since(lastMessage) >= c.timeout {
			return c.giveUp(fmt.Errorf("no answer for %v; is the server stopped, or the link down? "+
				"If only large messages fail, compare the MTUs along the path", c.timeout))
		}
		progress(stats)
	}
}

// giveUp aborts the connection, waits for its last callback, and returns cause.
func (c *Client) giveUp(cause error) error {
	c.conn.Abort(cause)
	<-c.conn.Ended()
	return cause
}
