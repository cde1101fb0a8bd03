package qpactor

import (
	"fmt"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/loop"
)

// This file answers datagram requests. It runs on the reactor, except for runOnRequest.
//
// A shared endpoint, which is the default kind, serves many peers. It has an id of its own, and a
// request's id is closed once it has carried the answer. A PerRequest endpoint is made for one
// request, and keeps that id.

// admitEndpointRequest finds or makes the endpoint for a request to a listener of ListenEndpoints.
// If it fails, the caller must refuse the request.
func (ln *Listener) admitEndpointRequest(l *loop.Loop, s *endpointSettings, request cmevents.Event) error {
	local := request.ID.LocalAddr().Addr()
	if e := ln.sharedEndpoints[local]; e != nil && e.refusal() == nil {
		e.takeSharedRequest(ln, request)
		return nil
	}
	if err := checkCount(&ln.actors, s.MaxEndpoints, "endpoints (Config.MaxEndpoints)"); err != nil {
		return err
	}
	if err := ln.checkDescriptors(request.ID.Device()); err != nil {
		return err
	}
	if s.PerRequest {
		e := newEndpoint(l, s, request.ID, ln)
		return e.takeOwnRequest(request)
	}
	e, err := startEndpoint(l, s, local, ln)
	if err != nil {
		return err
	}
	ln.sharedEndpoints[local] = e
	e.takeSharedRequest(ln, request)
	return nil
}

func (ln *Listener) refuseEndpointRequest(request cmevents.Event, why error) {
	var noPrivateData []byte
	ln.refuse("refused a datagram request", request, why, noPrivateData)
}

// takeSharedRequest takes a request for a shared endpoint. If the endpoint is still opening, the
// request waits for that.
func (e *Endpoint) takeSharedRequest(ln *Listener, request cmevents.Event) {
	if ln.halfOpen.Load() >= actor.MaxTasks {
		ln.refuseEndpointRequest(request, fmt.Errorf("%d requests already wait for an answer", actor.MaxTasks))
		return
	}
	ln.halfOpen.Add(1)
	e.observeCMEvents(request)
	r := newEndpointRequest(e, ln, request)
	if e.life.IsOpening() {
		e.opening.postpone(func() { e.considerSharedRequest(r) })
	} else {
		e.considerSharedRequest(r)
	}
}

// considerSharedRequest asks the handler about a request, unless the endpoint is ending.
func (e *Endpoint) considerSharedRequest(r *EndpointRequest) {
	if refusal := e.refusal(); refusal != nil {
		r.listener.halfOpen.Add(-1)
		r.listener.refuseEndpointRequest(r.event, refusal)
		return
	}
	e.askHandler(r, func() { e.answerSharedRequest(r) })
}

// answerSharedRequest tells the peer the endpoint's QP, or rejects the request.
func (e *Endpoint) answerSharedRequest(r *EndpointRequest) {
	id := r.event.ID
	if !r.accepted || e.life.HasStopped() {
		r.listener.halfOpen.Add(-1)
		e.reactor.Counters.Refused.Add(1)
		e.reactor.Refuse(id, r.rejection())
		return
	}
	accept := func() error {
		defer e.reactor.CloseID(id)
		return id.Accept(cmevents.ConnParam{PrivateData: r.reply, QP: e.link.QP})
	}
	e.runOnLane(e.reactor.Lanes.Setup, accept, func(err error) {
		r.listener.halfOpen.Add(-1)
		if err != nil {
			e.reactor.Counters.Refused.Add(1)
			e.reactor.Log.Info("could not answer a datagram request", zap.Stringer("peer", r.remote), zap.Error(err))
		}
	})
}

// takeOwnRequest begins to open a PerRequest endpoint. It fails if the loop is shutting down.
func (e *Endpoint) takeOwnRequest(request cmevents.Event) error {
	r := newEndpointRequest(e, e.listener, request)
	e.unanswered = r
	e.peerData = request.PrivateData
	if e.settings.OnRequest == nil {
		e.life.HandToUser()
	}
	if err := e.join(); err != nil {
		return err
	}
	e.observeCMEvents(request)
	// The device is opened first, so that OnRequest can ask for the MTU.
	e.runStep(e.reactor.Lanes.Setup, e.fitToDevice, func() {
		e.askHandler(r, func() { e.answerOwnRequest(r) })
	})
	return nil
}

// answerOwnRequest makes a PerRequest endpoint's QP, and sends the acceptance. If the handler has
// not accepted, it ends the endpoint, whose teardown sends the rejection.
func (e *Endpoint) answerOwnRequest(r *EndpointRequest) {
	if !r.accepted {
		e.abort(errRejected)
		return
	}
	accept := func() error { return e.id.Accept(cmevents.ConnParam{PrivateData: r.reply}) }
	e.startQP(func() {
		// From here on the request gets an acceptance, so a teardown must not reject it too.
		e.unanswered = nil
		e.runStep(e.reactor.Lanes.Setup, accept, e.announce)
	})
}

// askHandler has OnRequest decide on a request, or accepts it if the handler has no such callback.
// After the decision, answer runs on the reactor.
func (e *Endpoint) askHandler(r *EndpointRequest, answer func()) {
	if e.settings.OnRequest == nil {
		r.accepted = true
		r.reply = e.settings.PrivateData
		answer()
		return
	}
	e.actor.Lock()
	defer e.actor.Unlock()
	e.actor.Post(func() { e.runOnRequest(r, answer) })
}

// runOnRequest is the task that calls OnRequest. A panic there rejects the request.
func (e *Endpoint) runOnRequest(r *EndpointRequest, answer func()) {
	panicked := true
	defer func() {
		e.actor.Lock()
		defer e.actor.Unlock()
		r.decided = true
		if panicked {
			r.accepted = false
			r.reply = nil
		}
		// A PerRequest endpoint must end with the panic as its cause, and answer could give it
		// errRejected first. Its teardown sends the rejection anyway.
		isOwnRequest := r.event.ID == e.id
		if panicked && isOwnRequest {
			return
		}
		e.reactor.Post(answer)
	}()
	e.settings.OnRequest(r)
	panicked = false
}
