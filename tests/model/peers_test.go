package model

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file is peers that take what others need.

// strand makes a connection whose link falls silent inside a message. It stays so while the run goes on.
func (w *world) strand(config qpactor.Config, bytesThatPass int) {
	if w.troubled || deviceInfo().Transport != verbs.TransportIWARP {
		return
	}
	p := w.dialBy(config, route{relayed: true, places: true})
	if p.err != nil || !p.client.roundTrip(live) {
		return
	}
	p.harmed.Store(true)
	p.relay.SilenceAfter(bytesThatPass)
	p.client.send(keep, long)
	w.dial(config, false).client.roundTrip(isolated)
}

// cutSilentLinks lets the stranded connections end without waiting for their timeouts.
func (w *world) cutSilentLinks() {
	for _, relay := range w.relays {
		relay.Close()
	}
	w.relays = nil
}

// crowd has clients come to a listener with a limit, leave a message that it does not read yet, and abort.
// Each must hold its place until its OnClose, and give it up then.
func (w *world) crowd(limit int, raw bool) {
	if w.troubled {
		return
	}
	var places atomic.Int32
	opened, config := make(chan *qpactor.Conn, 16), qpactor.Config{Raw: raw, MaxConns: limit}
	ln, err := qpactor.ListenGroup(w.server.group, testenv.ListenAddr(), config, qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			held := places.Add(1)
			w.check(bounded, int(held) <= limit, "%d connections have not had their OnClose, and MaxConns is %d", held, limit)
			c.Pause()
			opened <- c
		},
		OnClose: func(*qpactor.Conn, error) { places.Add(-1) },
	})
	if !w.check(isolated, err == nil, "a listener failed for no reason: %v", err) {
		return
	}
	defer ln.Close()

	var waiting []*qpactor.Conn
	visit := func() error {
		ctx, cancel := context.WithTimeout(context.Background(), testenv.Timeout())
		defer cancel()
		c, err := qpactor.Dial(ctx, w.client.group.Next(), ln.Addr().String(), config, qpactor.Handler{})
		if err != nil {
			return err
		}
		defer c.Abort(errPlanned)
		if err = c.Send(nil); err == nil && w.await(bracketed, func() bool { return len(opened) > 0 }, "an accepted connection never opened") {
			server := <-opened
			waiting = append(waiting, server)
			w.await(intact, func() bool { return server.Stats().Undelivered > 0 }, "a message never arrived")
		}
		return err
	}
	leave := func() {
		for _, c := range waiting {
			c.Resume()
		}
		w.await(bracketed, func() bool { return places.Load() == 0 }, "a connection whose peer aborted never got OnClose")
	}

	for range limit {
		err := visit()
		w.check(isolated, err == nil, "a dial below the limit failed: %v", err)
	}
	for range 3 {
		// The server needs a moment to hear of the aborts.
		time.Sleep(briefly)
		err := visit()
		w.check(bounded, errors.Is(err, cmevents.ErrRejected), "a dial above the limit gave %v", err)
	}
	leave()
	w.await(live, func() bool { return visit() == nil }, "no place came free")
	leave()
}
