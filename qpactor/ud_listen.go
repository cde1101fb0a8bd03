package qpactor

import (
	"bytes"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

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
	s := &endpointServer{loop: l, set: set, shared: map[netip.Addr]*Endpoint{}}
	return listen(l, set.Space, set.Family, address, func(id *cmevents.ID) error { return set.checkListener(l, id) }, s.admit)
}

// Listen makes the endpoint the answer to requests at a port of its address; 0
// picks one. The listener stops when it is closed, or when the endpoint ends.
func (e *Endpoint) Listen(port uint16) (*Listener, error) {
	ln, err := listen(e.loop, e.set.Space, cmevents.AnyFamily, netip.AddrPortFrom(e.local.Addr(), port).String(), func(id *cmevents.ID) error {
		if err := e.refusal(); err != nil {
			return err
		}
		return e.set.checkListener(e.loop, id)
	}, e.serve)
	if err != nil {
		return nil, err
	}
	e.box.Lock()
	defer e.box.Unlock()
	if e.stage >= stageStopping {
		(*listenerMember)(ln).Abort(e.room.refusal)
		return nil, e.room.refusal
	}
	e.listeners = append(slices.DeleteFunc(e.listeners, func(old *Listener) bool { return old.Err() != nil }), ln)
	return ln, nil
}

func (s *endpointSettings) checkListener(l *loop.Loop, id *cmevents.ID) error {
	return checkListener(l, id, s.PrivateData, "a datagram acceptance", func(d *queues.Traits) error {
		const anyMTU = 1024
		_, err := s.fitTo(d, anyMTU)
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

// ownsEndpoint reports whether the endpoint was made for this request alone.
func (r *EndpointRequest) ownsEndpoint() bool { return r.event.ID == r.endpoint.id }

func (r *EndpointRequest) decide(accept bool, data []byte) error {
	e := r.endpoint
	err := checkDataLength("the private data", data, r.event.ID.PrivateDataLimits().Accept, "an answer to a datagram request")
	e.box.Lock()
	defer e.box.Unlock()
	switch {
	case r.decided:
		return errDecided
	case err != nil:
		return err
	case accept && e.room.refusal != nil:
		return e.room.refusal
	}
	r.decided, r.accepted, r.reply = true, accept, bytes.Clone(data)
	e.life.owesClose = e.life.owesClose || accept
	return nil
}

// ask runs OnRequest, and then answer on the reactor, even after a panic.
func (r *EndpointRequest) ask(answer func()) {
	e := r.endpoint
	returned := false
	defer func() {
		e.box.Lock()
		defer e.box.Unlock()
		r.decided = true
		if !returned {
			r.accepted, r.reply = false, nil
		}
		// The panic, not the rejection, must be the cause of an endpoint that was accepted.
		if returned || !r.ownsEndpoint() {
			e.r.Post(answer)
		}
	}()
	e.set.OnRequest(r)
	returned = true
}

// endpointServer is the state of ListenEndpoints.
type endpointServer struct {
	loop      *loop.Loop
	set       *endpointSettings
	endpoints atomic.Int64
	// shared has the endpoint for each local address. It belongs to the reactor.
	shared map[netip.Addr]*Endpoint
}

func (s *endpointServer) admit(ln *Listener, request cmevents.Event) {
	local := request.ID.LocalAddr().Addr()
	e := s.shared[local]
	var err error
	switch limit := s.set.MaxEndpoints; {
	case e != nil && e.refusal() == nil:
	case limit > 0 && s.endpoints.Load() >= int64(limit):
		err = fmt.Errorf("at its limit of %d endpoints (Config.MaxEndpoints)", limit)
	case s.set.PerRequest:
		e, err = newEndpoint(s.loop, s.set, request.ID, func(e *Endpoint) {
			e.server, e.owesAnswer, e.life.owesClose, e.peerData = s, true, s.set.OnRequest == nil, request.PrivateData
		})
	default:
		e, err = startEndpoint(s.loop, s.set, local, s)
	}
	switch {
	case err != nil:
		refuseRequest(ln, request, err)
	case s.set.PerRequest:
		e.requested(newEndpointRequest(e, ln, request))
	default:
		s.shared[local] = e
		e.serve(ln, request)
	}
}

func (s *endpointServer) forget(ended *Endpoint) {
	maps.DeleteFunc(s.shared, func(_ netip.Addr, e *Endpoint) bool { return e == ended })
}

func refuseRequest(ln *Listener, request cmevents.Event, why error) {
	ln.refuse("refused a datagram request", request, why, nil)
}

// requested starts a PerRequest endpoint.
func (e *Endpoint) requested(r *EndpointRequest) {
	e.showCMEvent(r.event)
	if !e.stepDone(nil) {
		return
	}
	answer := func() {
		if !r.accepted {
			e.box.Lock()
			defer e.box.Unlock()
			e.rejection = r.reply
			e.abortLocked(errRejected)
			return
		}
		e.runStep(e.r.Lanes.Setup, e.createQP, func() {
			if e.startLink() {
				e.owesAnswer = false
				e.runStep(e.r.Lanes.Setup, func() error { return e.id.Accept(cmevents.ConnParam{PrivateData: r.reply}) }, e.announce)
			}
		})
	}
	e.runStep(e.r.Lanes.Setup, e.fitToDevice, func() {
		if e.set.OnRequest == nil {
			r.accepted, r.reply = true, e.set.PrivateData
			answer()
			return
		}
		e.box.Lock()
		defer e.box.Unlock()
		e.box.Post(func() { r.ask(answer) })
	})
}

// serve takes a request for an endpoint that has many peers.
func (e *Endpoint) serve(ln *Listener, request cmevents.Event) {
	if ln.halfOpen.Load() >= actor.MaxTasks {
		refuseRequest(ln, request, fmt.Errorf("%d requests already wait for an answer", actor.MaxTasks))
		return
	}
	ln.halfOpen.Add(1)
	e.showCMEvent(request)
	if r := newEndpointRequest(e, ln, request); e.stage == stageOpening {
		e.requests = append(e.requests, r)
	} else {
		e.consider(r)
	}
}

func (e *Endpoint) consider(r *EndpointRequest) {
	e.box.Lock()
	refusal := e.room.refusal
	if refusal == nil && e.set.OnRequest != nil {
		e.box.Post(func() { r.ask(func() { e.answer(r) }) })
	}
	e.box.Unlock()
	if refusal != nil {
		r.listener.halfOpen.Add(-1)
		refuseRequest(r.listener, r.event, refusal)
	} else if e.set.OnRequest == nil {
		r.accepted, r.reply = true, e.set.PrivateData
		e.answer(r)
	}
}

func (e *Endpoint) answer(r *EndpointRequest) {
	id := r.event.ID
	if !r.accepted || e.stage >= stageStopping {
		r.listener.halfOpen.Add(-1)
		e.r.Counters.Refused.Add(1)
		if r.accepted {
			r.reply = nil
		}
		e.r.Refuse(id, r.reply)
		return
	}
	e.runOnLane(e.r.Lanes.Setup, func() error {
		defer e.r.CloseID(id)
		return id.Accept(cmevents.ConnParam{PrivateData: r.reply, QP: e.link.QP})
	}, func(err error) {
		r.listener.halfOpen.Add(-1)
		if err != nil {
			e.r.Counters.Refused.Add(1)
			e.r.Log.Info("could not answer a datagram request", zap.Stringer("peer", r.remote), zap.Error(err))
		}
	})
}
