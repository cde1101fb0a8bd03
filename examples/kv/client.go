package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const replyTimeout = 30 * time.Second

var (
	errMissing      = errors.New("no such key")
	errServerClosed = errors.New("the server closed the connection")
)

// source is how a value came.
type source string

const (
	bySend  source = "SEND"
	byRead  source = "READ"
	byCache source = "cache"
)

// client makes one request at a time, for one goroutine. It ends with its loop.
type client struct {
	conn    *qpactor.Conn
	replies chan reply // OnClose closes it, after setting ended.
	ended   error
	cache   cache
}

func dial(ctx context.Context, l *loop.Loop, address string) (*client, error) {
	c := &client{replies: make(chan reply, 1)}
	conn, err := qpactor.Dial(ctx, l, address, qpactor.Config{PrivateData: []byte{version}, MaxMessageSize: maxRequest}, qpactor.Handler{
		OnMessage: c.onMessage,
		OnClose: func(_ *qpactor.Conn, err error) {
			c.ended = cmp.Or(err, errServerClosed)
			close(c.replies)
		},
	})
	if rejection, ok := errors.AsType[*cmevents.RejectError](err); ok {
		return nil, fmt.Errorf("%w: %q", err, rejection.PrivateData)
	} else if err != nil {
		return nil, err
	}
	c.conn = conn
	w, err := parseWelcome(conn.PrivateData())
	if err != nil {
		conn.Abort(err)
		return nil, err
	}
	if err := c.subscribe(ctx, w); err != nil {
		log.Printf("working without a cache: %v", err)
	}
	return c, nil
}

func (c *client) subscribe(ctx context.Context, w welcome) error {
	if !w.group.IsValid() {
		return errors.New("the server's device has no multicast")
	}
	// The connection's own address is on the network that leads to the server.
	e, err := mcast.Open(c.conn.Loop(), mcast.Config{LocalAddr: c.conn.LocalAddr().Addr()}, mcast.Handler{
		OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) {
			if n, ok := parseNotice(d.Data); ok && n.server == w.server {
				c.cache.hear(n)
			}
		},
	})
	if err != nil {
		return err
	}
	if _, err := e.Join(ctx, w.group.String(), mcast.JoinConfig{}); err != nil {
		return errors.Join(err, e.Close())
	}
	return nil
}

func (c *client) onMessage(conn *qpactor.Conn, m qpactor.Message) {
	r, err := parseReply(m.Data)
	if err != nil {
		conn.Abort(err)
		return
	}
	r.body = bytes.Clone(r.body) // m.Data is only lent.
	select {
	case c.replies <- r:
	default:
		conn.Abort(errors.New("the server sent a reply to no request"))
	}
}

func (c *client) call(ctx context.Context, r request) (reply, error) {
	if err := r.check(); err != nil {
		return reply{}, err
	}
	if r.op == opSet || r.op == opDelete {
		c.cache.forget(r.key) // The next get must not depend on the notice.
	}
	ctx, cancel := context.WithTimeout(ctx, replyTimeout)
	defer cancel()
	// If the connection is ending, OnClose is about to say why.
	if err := c.conn.SendContext(ctx, r.encode()); err != nil && !errors.Is(err, net.ErrClosed) {
		return reply{}, err
	}
	select {
	case answer, ok := <-c.replies:
		switch {
		case !ok:
			return reply{}, c.ended
		case answer.status == statusMissing:
			return reply{}, errMissing
		case answer.status == statusFailed:
			return reply{}, fmt.Errorf("the server says %q", answer.body)
		}
		return answer, nil
	case <-ctx.Done():
		c.conn.Abort(ctx.Err()) // A late reply would be taken for the next request's.
		return reply{}, fmt.Errorf("waiting for the server's reply: %w", ctx.Err())
	}
}

// get returns bytes that the cache shares, and that must not be changed.
func (c *client) get(ctx context.Context, key string) ([]byte, source, error) {
	if data, ok := c.cache.get(key); ok {
		return data, byCache, nil
	}
	r, err := c.call(ctx, request{op: opGet, key: key})
	data, from := r.body, bySend
	if r.status == statusLeased {
		from = byRead
		data, err = c.read(ctx, r.body)
	}
	if err != nil {
		return nil, "", err
	}
	c.cache.put(key, data, r.change)
	return data, from, nil
}

// read fetches a leased value, and ends the lease.
func (c *client) read(ctx context.Context, descriptor []byte) (data []byte, err error) {
	defer func() {
		if err != nil {
			c.conn.Abort(err) // That ends the lease too, and any READ still under way.
		}
	}()
	var remote qpactor.Remote
	if err := remote.UnmarshalBinary(descriptor); err != nil {
		return nil, err
	}
	if remote.Length > maxValue {
		return nil, fmt.Errorf("the server offers %d bytes, and a value has at most %d", remote.Length, maxValue)
	}
	buffer, err := c.conn.Memory().NewReadBuffer(int(remote.Length))
	if err != nil {
		return nil, err
	}
	defer buffer.Release()
	if err := c.conn.Read(ctx, buffer, remote, 0); err != nil {
		return nil, err
	}
	// Only now, since a message can overtake a READ. Should it fail, the connection's end frees the value.
	_ = c.conn.Send(request{op: opRelease}.encode())
	return bytes.Clone(buffer.Bytes()), nil
}
