package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	maxClients = 256
	// heartbeatInterval is how often the server repeats its last notice.
	heartbeatInterval = 250 * time.Millisecond
)

type server struct {
	store   *store
	welcome welcome
}

// session is the server's state for one connection.
type session struct {
	// lease is the large value that the client may be reading, or nil. The session holds a
	// reference to it, so that its region outlasts an overwrite or a delete.
	lease *value
}

// serve runs a server until ctx ends, and then shuts the loop down.
func serve(ctx context.Context, l *loop.Loop, address string, group netip.Addr, capacity int64) error {
	addr, err := cmevents.Resolve(ctx, address)
	if err != nil {
		return err
	}
	// A region can be read only through its own device, so all connections must use one device.
	if addr.Addr().IsUnspecified() {
		return errors.New("-listen needs the address of one device; rdmaloop doctor lists them")
	}
	id := rand.Uint64()
	s := &server{store: newStore(id, capacity), welcome: welcome{serverID: id}}
	err = s.publishTo(ctx, l, addr.Addr(), group)
	if errors.Is(err, errors.ErrUnsupported) {
		log.Printf("clients will not cache: %v", err)
	} else if err != nil {
		return err
	}
	config := qpactor.Config{MaxMessageSize: maxRequestSize, MaxConns: maxClients}
	handler := qpactor.Handler{OnRequest: s.onRequest, OnMessage: s.onMessage, OnClose: s.onClose}
	listener, err := qpactor.Listen(l, addr.String(), config, handler)
	if err != nil {
		return err
	}
	fmt.Println("listening", listener.Addr())

	listenErr := s.sendHeartbeats(ctx, listener)
	// Closing the loop ends every connection and so every lease. The store can then free all
	// values. The caller closes the loop too, for the early returns above, and a second Close is
	// harmless.
	closeErr := l.Close()
	s.store.close()
	fmt.Println("stopped", s.store)
	return errors.Join(listenErr, closeErr)
}

// publishTo joins the group from the local address, and has the store publish its changes there.
func (s *server) publishTo(ctx context.Context, l *loop.Loop, local, group netip.Addr) error {
	e, err := mcast.Open(l, mcast.Config{LocalAddr: local}, mcast.Handler{})
	if err != nil {
		return err
	}
	g, err := e.Join(ctx, group.String(), mcast.JoinConfig{SendOnly: true})
	if err != nil {
		return errors.Join(err, e.Close())
	}
	s.welcome.group = group
	s.store.publish = func(n notice) {
		// A notice that cannot be sent is like one that the network lost: clients see the gap.
		_ = g.Publish(n.encode())
	}
	return nil
}

// sendHeartbeats repeats the last notice at intervals, until ctx ends or the listener fails.
func (s *server) sendHeartbeats(ctx context.Context, listener *qpactor.Listener) error {
	ticker := time.NewTicker(heartbeatInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			s.store.repeatNotice()
		case <-listener.Done():
			return listener.Err()
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *server) onRequest(r *qpactor.Request) {
	var err error
	if bytes.Equal(r.PrivateData(), []byte{version}) {
		_, err = r.Accept(s.welcome.encode())
	} else {
		err = r.Reject(fmt.Appendf(nil, "kv speaks only version %d", version))
	}
	if err != nil {
		log.Print(err)
	}
}

func (s *server) onMessage(c *qpactor.Conn, m qpactor.Message) {
	// Any request ends the client's lease, so a client can keep at most one old value in memory.
	s.endLease(c)
	r, err := parseRequest(m.Data)
	if err != nil {
		c.Abort(err)
		return
	}
	if r.opcode == opRelease {
		return
	}
	answer := s.execute(c, r)
	if err := c.Send(answer.encode()); err != nil {
		c.Abort(err)
	}
}

// onClose runs however the connection ended, and only once the client can no longer READ through
// it. That makes it a safe place to end the lease of a client that has crashed.
func (s *server) onClose(c *qpactor.Conn, err error) {
	s.endLease(c)
	if err != nil {
		log.Print(err)
	}
}

func (s *server) execute(c *qpactor.Conn, r request) reply {
	switch r.opcode {
	case opGet:
		return s.get(c, r.key)
	case opSet:
		if err := s.store.set(c.Memory(), r.key, r.value); err != nil {
			return reply{status: statusFailed, body: []byte(err.Error())}
		}
		return reply{status: statusOK}
	case opDelete:
		existed := s.store.remove(r.key)
		if !existed {
			return reply{status: statusMissing}
		}
		return reply{status: statusOK}
	case opStats:
		stats := c.Loop().Stats()
		body := fmt.Appendf(nil, "%v clients=%d registered=%d", s.store, stats.Conns, stats.RegisteredBytes)
		return reply{status: statusOK, body: body}
	default:
		return reply{status: statusFailed, body: fmt.Appendf(nil, "unknown op %d", r.opcode)}
	}
}

// get replies with a small value itself, and with a lease on a large one.
func (s *server) get(c *qpactor.Conn, key string) reply {
	v, change := s.store.get(key)
	if v == nil {
		return reply{status: statusMissing}
	}
	if v.region == nil {
		defer s.store.release(v)
		return reply{status: statusOK, change: change, body: v.small}
	}
	qpactor.State[session](c).lease = v
	descriptor, _ := v.region.Remote().MarshalBinary() // MarshalBinary never fails.
	return reply{status: statusLeased, change: change, body: descriptor}
}

func (s *server) endLease(c *qpactor.Conn) {
	sess := qpactor.State[session](c)
	s.store.release(sess.lease)
	sess.lease = nil
}
