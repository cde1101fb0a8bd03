package main

import (
	"bytes"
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

// source says how a value reached the client.
type source string

const (
	bySend  source = "SEND"
	byRead  source = "READ"
	byCache source = "cache"
)

// client is a connection to a server. It makes one request at a time, and is for one goroutine to
// use. It has no Close, because closing its loop closes all that it has opened.
type client struct {
	conn *qpactor.Conn
	// replies passes each reply from OnMessage to the caller. OnClose sets closeCause, and then
	// closes replies.
	replies    chan reply
	closeCause error
	cache      cache
}

func dial(ctx context.Context, l *loop.Loop, address string) (*client, error) {
	c := &client{replies: make(chan reply, 1)}
	config := qpactor.Config{PrivateData: []byte{version}, MaxMessageSize: maxRequestSize}
	conn, err := qpactor.Dial(ctx, l, address, config, qpactor.Handler{OnMessage: c.onMessage, OnClose: c.onClose})
	if rejection, ok := errors.AsType[*cmevents.RejectError](err); ok {
		// The server gives its reason as the rejection's private data.
		return nil, fmt.Errorf("%w: %q", err, rejection.PrivateData)
	}
	if err != nil {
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

// subscribe joins the server's multicast group, and passes the server's notices to the cache.
func (c *client) subscribe(ctx context.Context, w welcome) error {
	if !w.group.IsValid() {
		return errors.New("the server's device has no multicast")
	}
	// Join from the connection's local address, which is on the network that leads to the server.
	config := mcast.Config{LocalAddr: c.conn.LocalAddr().Addr()}
	e, err := mcast.Open(c.conn.Loop(), config, mcast.Handler{
		OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) {
			n, ok := parseNotice(d.Data)
			if ok && n.serverID == w.serverID {
				c.cache.onNotice(n)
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
	// m.Data is valid only until this callback returns, so the reply needs a copy.
	r, err := parseReply(bytes.Clone(m.Data))
	if err != nil {
		conn.Abort(err)
		return
	}
	select {
	case c.replies <- r:
	default:
		conn.Abort(errors.New("the server sent a reply to no request"))
	}
}

func (c *client) onClose(_ *qpactor.Conn, err error) {
	if err == nil {
		err = errServerClosed
	}
	c.closeCause = err
	close(c.replies)
}

// call sends a request and waits for its reply. It turns a reply that reports a failure into an
// error.
func (c *client) call(ctx context.Context, r request) (reply, error) {
	if err := r.validate(); err != nil {
		return reply{}, err
	}
	if r.opcode == opSet || r.opcode == opDelete {
		// This client must see its own change at once, without waiting for the notice.
		c.cache.remove(r.key)
	}
	ctx, cancel := context.WithTimeout(ctx, replyTimeout)
	defer cancel()
	err := c.conn.SendContext(ctx, r.encode())
	// net.ErrClosed only says that the connection is ending. awaitReply then returns the cause.
	if err != nil && !errors.Is(err, net.ErrClosed) {
		return reply{}, err
	}
	answer, err := c.awaitReply(ctx)
	if err != nil {
		return reply{}, err
	}
	switch answer.status {
	case statusMissing:
		return reply{}, errMissing
	case statusFailed:
		return reply{}, fmt.Errorf("the server says %q", answer.body)
	default:
		return answer, nil
	}
}

func (c *client) awaitReply(ctx context.Context) (reply, error) {
	select {
	case answer, ok := <-c.replies:
		if !ok {
			return reply{}, c.closeCause
		}
		return answer, nil
	case <-ctx.Done():
		// The connection is of no more use, because a late reply would be taken for the next one.
		c.conn.Abort(ctx.Err())
		return reply{}, fmt.Errorf("waiting for the server's reply: %w", ctx.Err())
	}
}

func (c *client) set(ctx context.Context, key string, data []byte) error {
	_, err := c.call(ctx, request{opcode: opSet, key: key, value: data})
	return err
}

func (c *client) delete(ctx context.Context, key string) error {
	_, err := c.call(ctx, request{opcode: opDelete, key: key})
	return err
}

// get returns a key's value. The cache shares the bytes, so the caller must not change them.
func (c *client) get(ctx context.Context, key string) ([]byte, source, error) {
	if data, ok := c.cache.get(key); ok {
		return data, byCache, nil
	}
	r, err := c.call(ctx, request{opcode: opGet, key: key})
	if err != nil {
		return nil, "", err
	}
	if r.status != statusLeased {
		c.cache.put(key, r.body, r.change)
		return r.body, bySend, nil
	}
	data, err := c.readLeased(ctx, r.body)
	if err != nil {
		// Aborting ends the lease, and any READ that is still under way.
		c.conn.Abort(err)
		return nil, "", err
	}
	c.cache.put(key, data, r.change)
	return data, byRead, nil
}

// readLeased READs the value that a reply's descriptor points to, and then ends the lease.
func (c *client) readLeased(ctx context.Context, descriptor []byte) ([]byte, error) {
	var remote qpactor.Remote
	if err := remote.UnmarshalBinary(descriptor); err != nil {
		return nil, err
	}
	if remote.Length > maxValueSize {
		return nil, fmt.Errorf("the server offers %d bytes, and a value has at most %d", remote.Length, maxValueSize)
	}
	buffer, err := c.conn.Memory().NewReadBuffer(int(remote.Length))
	if err != nil {
		return nil, err
	}
	defer buffer.Release()
	if err := c.conn.Read(ctx, buffer, remote, 0); err != nil {
		return nil, err
	}
	// A message can overtake a READ, so the release must wait until the READ has completed. If the
	// release cannot be sent, the end of the connection frees the value.
	_ = c.conn.Send(request{opcode: opRelease}.encode())
	return bytes.Clone(buffer.Bytes()), nil
}
