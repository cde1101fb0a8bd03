package qpactor

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/loop"
)

// ListenEndpoints answers [DialEndpoint] and [Endpoint.Resolve] at "host:port",
// which is read as in [Listen]. The first request to each local address opens
// an endpoint there, which then serves any number of peers; should it end, the
// next request opens another. With config.PerRequest each request gets its own.
// Endpoints carry on when the listener is closed.
func ListenEndpoints(l *loop.Loop, address string, config EndpointConfig, handler EndpointHandler) (*Listener, error) {
	set, err := newEndpointSettings(config, handler)
	if err != nil {
		return nil, &Error{Op: "listen", Err: err}
	}
	defer set.namespace.release()
	prepare := func(id *cmevents.ID) error { return set.checkListener(l, id) }
	ln, err := listen(l, set.Space, set.Family, address, prepare, func(ln *Listener, request cmevents.Event) {
		if err := ln.admitPeer(l, set, request); err != nil {
			refuseRequest(ln, request, err)
		}
	})
	if err == nil {
		set.namespace.holdUntil(ln.Done())
	}
	return ln, err
}

// Listen makes the endpoint the answer to requests at a port of its address; 0
// picks one. The listener stops when it is closed, or when the endpoint ends.
func (e *Endpoint) Listen(port uint16) (*Listener, error) {
	if err := e.refusal(); err != nil {
		return nil, err
	}
	address := netip.AddrPortFrom(e.local.Addr(), port).String()
	prepare := func(id *cmevents.ID) error { return e.settings.checkListener(e.loop, id) }
	var ln *Listener
	err := e.namespace.Do(func() (err error) {
		ln, err = listen(e.loop, e.settings.Space, cmevents.AnyFamily, address, prepare, e.serve)
		return err
	})
	if err != nil {
		return nil, err
	}
	e.actor.Lock()
	defer e.actor.Unlock()
	if e.life.HasStopped() {
		(*listenerMember)(ln).Abort(e.room.Refusal())
		return nil, e.room.Refusal()
	}
	e.listeners = append(slices.DeleteFunc(e.listeners, func(old *Listener) bool { return old.Err() != nil }), ln)
	return ln, nil
}

func (s *endpointSettings) checkListener(l *loop.Loop, id *cmevents.ID) error {
	return checkListener(l, id, s.PrivateData, "a datagram acceptance", func(d *queues.Traits) error {
		const anyMTU = 1024
		_, err := s.fitTo(d, anyMTU, 1)
		return err
	})
}

// EndpointRequest is a peer that asks for an endpoint's QP. It is good until OnRequest returns.
type EndpointRequest struct {
	endpoint      *Endpoint
	listener      *Listener
	event         cmevents.Event
	local, remote netip.AddrPort

	// The endpoint's lock guards these.
	decided, accepted bool
	reply             []byte
}

func newEndpointRequest(e *Endpoint, ln *Listener, event cmevents.Event) *EndpointRequest {
	return &EndpointRequest{endpoint: e, listener: ln, event: event, local: event.ID.LocalAddr(), remote: event.ID.RemoteAddr()}
}

// LocalAddr returns the address that the peer dialled.
func (r *EndpointRequest) LocalAddr() netip.AddrPort { return r.local }

// RemoteAddr returns the peer's address. Its QP is known only from its first datagram.
func (r *EndpointRequest) RemoteAddr() netip.AddrPort { return r.remote }

// PrivateData returns what the peer sent, which InfiniBand and RoCE pad with zeros. Do not change it.
func (r *EndpointRequest) PrivateData() []byte { return r.event.PrivateData }

// MTU is [Endpoint.MTU].
func (r *EndpointRequest) MTU() int { return r.endpoint.MTU() }

// Accept answers with privateData, of up to 136 bytes, once OnRequest has
// returned, and returns the endpoint that will serve the peer. After an error
// about the data's length, the request can still be answered.
func (r *EndpointRequest) Accept(privateData []byte) (*Endpoint, error) {
	if err := r.decide(true, privateData); err != nil {
		return nil, &Error{"accept", r.remote, err}
	}
	return r.endpoint, nil
}

// Reject refuses the peer, which gets privateData in a [*cmevents.RejectError].
// That is no access control: whoever knows a QP's number and qkey can send to it.
func (r *EndpointRequest) Reject(privateData []byte) error {
	if err := r.decide(false, privateData); err != nil {
		return &Error{"reject", r.remote, err}
	}
	return nil
}

func (r *EndpointRequest) decide(accept bool, data []byte) error {
	e := r.endpoint
	err := checkDataLength("the private data", data, r.event.ID.PrivateDataLimits().Accept, "an answer to a datagram request")
	e.actor.Lock()
	defer e.actor.Unlock()
	switch {
	case r.decided:
		return errDecided
	case err != nil:
		return err
	case accept && e.room.Refusal() != nil:
		return e.room.Refusal()
	}
	r.decided, r.accepted, r.reply = true, accept, bytes.Clone(data)
	if accept {
		e.life.HandToUser()
	}
	return nil
}

// rejection is the private data for a peer that is turned away, which may be in spite of an Accept.
func (r *EndpointRequest) rejection() []byte {
	if r.accepted {
		return nil
	}
	return r.reply
}

// ask has OnRequest decide, or accepts if there is none. It then runs answer. Reactor only.
func (r *EndpointRequest) ask(answer func()) {
	e := r.endpoint
	if e.settings.OnRequest == nil {
		r.accepted, r.reply = true, e.settings.PrivateData
		answer()
		return
	}
	e.actor.Lock()
	defer e.actor.Unlock()
	e.actor.Post(func() { r.callOnRequest(answer) })
}

// callOnRequest has the reactor run answer afterwards, even after a panic.
func (r *EndpointRequest) callOnRequest(answer func()) {
	e := r.endpoint
	returned := false
	defer func() {
		e.actor.Lock()
		defer e.actor.Unlock()
		r.decided = true
		if !returned {
			r.accepted, r.reply = false, nil
		}
		// The panic, not the rejection, must be the cause of an endpoint that was made for this request.
		if returned || r.event.ID != e.id {
			e.reactor.Post(answer)
		}
	}()
	e.settings.OnRequest(r)
	returned = true
}

// admitPeer finds or makes the endpoint for a request.
func (ln *Listener) admitPeer(l *loop.Loop, set *endpointSettings, request cmevents.Event) error {
	local := request.ID.LocalAddr().Addr()
	if e := ln.shared[local]; e != nil && e.refusal() == nil {
		e.serve(ln, request)
		return nil
	}
	if err := atLimit(&ln.actors, set.MaxEndpoints, "endpoints (Config.MaxEndpoints)"); err != nil {
		return err
	}
	if err := ln.checkDescriptors(request.ID.Device()); err != nil {
		return err
	}
	if set.PerRequest {
		return newEndpoint(l, set, request.ID, ln).serveOne(request)
	}
	e, err := startEndpoint(l, set, local, ln)
	if err == nil {
		ln.shared[local] = e
		e.serve(ln, request)
	}
	return err
}

func refuseRequest(ln *Listener, request cmevents.Event, why error) {
	ln.refuse("refused a datagram request", request, why, nil)
}

// serveOne starts a PerRequest endpoint, which has the request's id.
func (e *Endpoint) serveOne(request cmevents.Event) error {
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
	e.runStep(e.reactor.Lanes.Setup, e.fitToDevice, func() { r.ask(r.answerAlone) })
	return nil
}

// answerAlone opens or ends the endpoint that was made for the request.
func (r *EndpointRequest) answerAlone() {
	e := r.endpoint
	if !r.accepted {
		e.abort(errRejected)
		return
	}
	e.startQP(func() {
		e.unanswered = nil
		e.runStep(e.reactor.Lanes.Setup, func() error { return e.id.Accept(cmevents.ConnParam{PrivateData: r.reply}) }, e.announce)
	})
}

// serve takes a request for an endpoint that has many peers.
func (e *Endpoint) serve(ln *Listener, request cmevents.Event) {
	if ln.halfOpen.Load() >= actor.MaxTasks {
		refuseRequest(ln, request, fmt.Errorf("%d requests already wait for an answer", actor.MaxTasks))
		return
	}
	ln.halfOpen.Add(1)
	e.observeCMEvents(request)
	if r := newEndpointRequest(e, ln, request); e.life.IsOpening() {
		e.opening.postpone(r.consider)
	} else {
		r.consider()
	}
}

func (r *EndpointRequest) consider() {
	if refusal := r.endpoint.refusal(); refusal != nil {
		r.listener.halfOpen.Add(-1)
		refuseRequest(r.listener, r.event, refusal)
		return
	}
	r.ask(r.answerShared)
}

// answerShared gives the peer the QP of an endpoint that is open, or refuses it.
func (r *EndpointRequest) answerShared() {
	e, id := r.endpoint, r.event.ID
	if !r.accepted || e.life.HasStopped() {
		r.listener.halfOpen.Add(-1)
		e.reactor.Counters.Refused.Add(1)
		e.reactor.Refuse(id, r.rejection())
		return
	}
	e.runOnLane(e.reactor.Lanes.Setup, func() error {
		defer e.reactor.CloseID(id)
		return id.Accept(cmevents.ConnParam{PrivateData: r.reply, QP: e.link.QP})
	}, func(err error) {
		r.listener.halfOpen.Add(-1)
		if err != nil {
			e.reactor.Counters.Refused.Add(1)
			e.reactor.Log.Info("could not answer a datagram request", zap.Stringer("peer", r.remote), zap.Error(err))
		}
	})
}
