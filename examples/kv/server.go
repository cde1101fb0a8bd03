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
	heartbeat  = 250 * time.Millisecond
)

type server struct {
	store   store
	welcome welcome
}

// session is one connection's state. Its lease is the value that the client may be reading.
type session struct{ lease *value }

// serve runs until ctx ends, and then shuts l down.
func serve(ctx context.Context, l *loop.Loop, address string, group netip.Addr, capacity int64) error {
	addr, err := cmevents.Resolve(ctx, address)
	if err != nil {
		return err
	}
	// A region belongs to one device, and so must every connection that is to read it.
	if addr.Addr().IsUnspecified() {
		return errors.New("-listen needs the address of one device; rdmaloop doctor lists them")
	}
	id := rand.Uint64()
	s := &server{
		store:   store{capacity: capacity, values: map[string]*value{}, last: notice{server: id}, publish: func(notice) {}},
		welcome: welcome{server: id},
	}
	if err := s.publishTo(ctx, l, addr.Addr(), group); errors.Is(err, errors.ErrUnsupported) {
		log.Printf("clients will not cache: %v", err)
	} else if err != nil {
		return err
	}
	listener, err := qpactor.Listen(l, addr.String(), qpactor.Config{MaxMessageSize: maxRequest, MaxConns: maxClients}, qpactor.Handler{
		OnRequest: s.onRequest,
		OnMessage: s.onMessage,
		// OnClose comes however the client went, and only once it can read no more.
		OnClose: func(c *qpactor.Conn, err error) {
			s.endLease(c)
			if err != nil {
				log.Print(err)
			}
		},
	})
	if err != nil {
		return err
	}
	fmt.Println("listening", listener.Addr())

	for beat := time.Tick(heartbeat); ctx.Err() == nil && err == nil; {
		select {
		case <-beat:
			s.store.repeat()
		case <-listener.Done():
			err = listener.Err()
		case <-ctx.Done():
		}
	}
	err = errors.Join(err, l.Close())
	s.store.close()
	fmt.Println("stopped", &s.store)
	return err
}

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
	// A notice that is refused here is like one that the network lost: clients see the gap.
	s.store.publish = func(n notice) { _ = g.Publish(n.encode()) }
	return nil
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
	s.endLease(c) // Any request ends it, so a client can pin only one value.
	r, err := parseRequest(m.Data)
	if err == nil && r.op != opRelease {
		err = c.Send(s.answer(c, r).encode())
	}
	if err != nil {
		c.Abort(err)
	}
}

func (s *server) answer(c *qpactor.Conn, r request) reply {
	switch r.op {
	case opGet:
		return s.get(c, r.key)
	case opSet:
		if err := s.store.set(c.Memory(), r.key, r.value); err != nil {
			return reply{status: statusFailed, body: []byte(err.Error())}
		}
		return reply{status: statusOK}
	case opDelete:
		if !s.store.replace(r.key, nil) {
			return reply{status: statusMissing}
		}
		return reply{status: statusOK}
	case opStats:
		stats := c.Loop().Stats()
		return reply{status: statusOK, body: fmt.Appendf(nil, "%v clients=%d registered=%d", &s.store, stats.Conns, stats.RegisteredBytes)}
	default:
		return reply{status: statusFailed, body: fmt.Appendf(nil, "unknown op %d", r.op)}
	}
}

func (s *server) get(c *qpactor.Conn, key string) reply {
	v, change := s.store.get(key)
	if v == nil {
		return reply{status: statusMissing}
	}
	if v.region == nil {
		defer s.store.release(v)
		return reply{statusOK, change, v.small}
	}
	qpactor.State[session](c).lease = v
	descriptor, _ := v.region.Remote().MarshalBinary() // It never fails.
	return reply{statusLeased, change, descriptor}
}

func (s *server) endLease(c *qpactor.Conn) {
	state := qpactor.State[session](c)
	s.store.release(state.lease)
	state.lease = nil
}
