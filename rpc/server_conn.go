package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

var errExpired = fmt.Errorf("%w while the request was on its way", context.DeadlineExceeded)

// link is the server's end of one connection.
type link struct {
	session *serverSession
	conn    *qpactor.Conn
	role    role
	// gone is closed by OnClose.
	gone chan struct{}
	// parked counts the answers that wait for room.
	parked atomic.Int32
}

// received returns an error if the client has broken the protocol.
func (k *link) received(m qpactor.Message) error {
	if len(m.Data) > 0 && kind(m.Data[0]) == kindRequest {
		return k.receivedRequest(m)
	}
	var f frame
	if err := f.parse(m.Data); err != nil {
		return err
	}
	if f.kind != kindCancel {
		return violation("a client sent a message of kind %d", f.kind)
	}
	k.session.cancel(f.id)
	return nil
}

func (k *link) receivedRequest(m qpactor.Message) error {
	var request frame
	call, err := newCall(k, m, &request)
	if err != nil {
		return err
	}
	verdict, err := k.session.enter(call, &request)
	switch verdict {
	case start:
		k.session.server.routeOf(call.Method).start(call)
		return nil
	case refuse:
		k.refuse(kindBusy, call.id)
	case sendElsewhere:
		k.refuse(kindLeaving, call.id)
	case expire:
		k.session.server.counts.expired.Add(1)
		call.sendFailure(errExpired, true)
	case ignore:
	}
	call.kept.Release()
	return err
}

func (k *link) refuse(why kind, id uint32) {
	k.session.server.counts.refused.Add(1)
	_ = k.post(&frame{kind: why, id: id}, gathered{}) // If the connection has ended, the client knows.
}

// isFlooded reports whether the client has sent more requests than the answers that it has taken allow.
// The slack is for answers that have left and whose goroutines have yet to say so.
func (k *link) isFlooded() bool {
	const slack = 1024
	return int(k.parked.Load()) > k.session.server.config.MaxClientCalls+slack
}

// gathered is what ReplyParts adds to an answer.
type gathered struct {
	parts    []qpactor.Buffer
	released func()
	// The parts may point into call's request.
	call *Call
}

func (g gathered) clone() gathered {
	return gathered{append([]qpactor.Buffer(nil), g.parts...), g.released, g.call}
}

func (g gathered) releaseParts() {
	for _, part := range g.parts {
		part.Release() // It does nothing to a part of a region.
	}
}

// discard is for parts that were not sent.
func (g gathered) discard() {
	if g.releaseParts(); g.released != nil {
		g.released()
	}
}

// post sends an answer, and never waits: if there is no room, a goroutine does.
// Unless it fails it takes the parts, and runs released when the device has let go of them.
func (k *link) post(f *frame, g gathered) error {
	err := sender{conn: k.conn}.send(f, g.parts)
	switch released := g.released; {
	case errors.Is(err, qpactor.ErrWouldBlock):
		k.park(f, g)
		return nil
	case err == nil && released != nil:
		k.session.addWork()
		go func() {
			defer k.session.finishWork()
			k.awaitDevice()
			released()
		}()
	}
	return err
}

func (k *link) park(f *frame, g gathered) {
	size := len(f.body) + lengthOf(g.parts)
	k.session.growBacklog(size)
	k.parked.Add(1)
	k.session.addWork()
	if g.call != nil {
		g.call.bodyLoans.Add(1)
	}
	go k.sendParked(f.cloneAnswer(), g.clone(), size)
}

func (k *link) sendParked(f frame, g gathered, size int) {
	defer k.session.finishWork()
	waiting := sender{k.conn, context.Background()}
	if err := waiting.send(&f, g.parts); err != nil {
		g.releaseParts()
		failure := failureOf(err)
		failure.id = f.id
		_ = waiting.send(&failure, nil) // If the connection has ended, the client knows.
	}
	k.parked.Add(-1)
	k.session.shrinkBacklog(size)
	if g.call != nil {
		g.call.dropBody()
	}
	if g.released != nil {
		k.awaitDevice()
		g.released()
	}
}

// awaitDevice returns once the device has let go of all that has been sent.
func (k *link) awaitDevice() {
	if k.conn.Flush(context.Background()) != nil {
		<-k.gone
	}
}
