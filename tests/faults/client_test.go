package faults

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// window is how many messages a client keeps in flight. It is below a raw peer's receive depth.
const window = 8

// message returns size bytes that depend on number and on their place.
func message(number uint64, size int) []byte {
	data := make([]byte, size+7)
	for at := 0; at < size; at += 8 {
		binary.LittleEndian.PutUint64(data[at:], (number<<32+uint64(at)+1)*0x9e3779b97f4a7c15)
	}
	return data[:size]
}

func compare(what string, want, got []byte) error {
	if bytes.Equal(want, got) {
		return nil
	}
	if len(want) != len(got) {
		return fmt.Errorf("%s has %d bytes, not %d", what, len(got), len(want))
	}
	at := 0
	for want[at] == got[at] {
		at++
	}
	wrong := got[at:min(at+8, len(got))]
	return fmt.Errorf("%s of %d bytes has %x at %d, which belongs at %d", what, len(got), wrong, at, bytes.Index(want, wrong))
}

// client is a connection to a server, whose echoes it checks.
type client struct {
	*qpactor.Conn
	raw    bool
	region qpactor.Remote
	sent   uint64
	// awaited holds the messages whose echoes are due, and room a token for each.
	awaited chan []byte
	room    chan struct{}
	echoed  atomic.Uint64

	closed   chan struct{}
	cause    error
	closedAt time.Time
}

func dial(t *testing.T, l *loop.Loop, address string, config qpactor.Config) *client {
	t.Helper()
	c, err := tryDial(testenv.Context(t), l, address, config)
	require.NoError(t, err)
	t.Cleanup(func() { c.Abort(nil) })
	return c
}

func tryDial(ctx context.Context, l *loop.Loop, address string, config qpactor.Config) (_ *client, err error) {
	c := &client{raw: config.Raw, awaited: make(chan []byte, window), room: make(chan struct{}, window), closed: make(chan struct{})}
	c.Conn, err = qpactor.Dial(ctx, l, address, config, qpactor.Handler{
		OnMessage: c.checkEcho,
		OnClose: func(_ *qpactor.Conn, err error) {
			c.cause, c.closedAt = err, time.Now()
			close(c.closed)
		},
	})
	if err != nil {
		return nil, err
	}
	if data := c.PrivateData(); len(data) >= qpactor.RemoteSize {
		err = c.region.UnmarshalBinary(data[:qpactor.RemoteSize])
	}
	return c, err
}

func (c *client) checkEcho(conn *qpactor.Conn, m qpactor.Message) {
	select {
	case want := <-c.awaited:
		if err := compare(fmt.Sprint("echo ", c.echoed.Load()), want, m.Data); err != nil {
			conn.Abort(err)
			return
		}
		c.echoed.Add(1)
		<-c.room
	default:
		conn.Abort(errors.New("an echo came for which nothing was sent"))
	}
}

// nextSize varies between inline, one packet, several packets and, if managed, several frames.
func (c *client) nextSize() int {
	sizes := []int{8, 1000, 64, 4096, 20000}
	if c.raw {
		sizes = sizes[:4]
	}
	return sizes[c.sent%uint64(len(sizes))]
}

// takeRoom waits until fewer than window echoes are due.
func (c *client) takeRoom(ctx context.Context) error {
	select {
	case c.room <- struct{}{}:
		return nil
	case <-c.closed:
		return errors.Join(net.ErrClosed, c.cause)
	case <-ctx.Done():
		return fmt.Errorf("%w, with %+v", ctx.Err(), c.Stats())
	}
}

func (c *client) send(ctx context.Context, size int) error {
	if err := c.takeRoom(ctx); err != nil {
		return err
	}
	data := message(c.sent, size)
	c.sent++
	c.awaited <- data
	return c.SendContext(ctx, data)
}

// settle waits for all the echoes that are due.
func (c *client) settle(ctx context.Context) error {
	for range window {
		if err := c.takeRoom(ctx); err != nil {
			return err
		}
	}
	for range window {
		<-c.room
	}
	return nil
}

// exchange has count messages echoed.
func (c *client) exchange(ctx context.Context, count int) error {
	for range count {
		if err := c.send(ctx, c.nextSize()); err != nil {
			return err
		}
	}
	return c.settle(ctx)
}

// checkRead READs part of the server's region.
func (c *client) checkRead(ctx context.Context, offset, size int) error {
	buffer, err := c.Memory().NewReadBuffer(size)
	if err != nil {
		return err
	}
	clear(buffer.Bytes())
	if err = c.Read(ctx, buffer, c.region, uint64(offset)); err == nil {
		err = compare("a READ", message(0, offset+size)[offset:], buffer.Bytes())
	}
	buffer.Release()
	return err
}

func (c *client) requireWorks(t *testing.T) {
	t.Helper()
	require.NoError(t, c.exchange(testenv.Context(t), 5))
	require.NoError(t, c.checkRead(testenv.Context(t), 3, 2000))
}

// keepBusy returns once traffic flows, which it does until the connection ends.
func (c *client) keepBusy(t *testing.T) {
	t.Helper()
	ctx, stopped, before := t.Context(), make(chan struct{}), c.echoed.Load()
	go func() {
		defer close(stopped)
		for c.send(ctx, c.nextSize()) == nil {
			// Flat out, it would starve the other tests that have time limits.
			time.Sleep(time.Duration(testenv.Scale(1, 10)) * time.Millisecond)
		}
	}()
	t.Cleanup(func() { <-stopped })
	require.Eventually(t, func() bool { return c.echoed.Load() > before+window }, testenv.Timeout(), pollEvery)
}

// ending waits for OnClose, and returns its error.
func (c *client) ending(t *testing.T) error {
	t.Helper()
	testenv.Receive(t, c.closed, "OnClose")
	return c.cause
}

func (c *client) requireClosesCleanly(t *testing.T) {
	t.Helper()
	require.NoError(t, c.Close())
	require.NoError(t, c.ending(t))
}
