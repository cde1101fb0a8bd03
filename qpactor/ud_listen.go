package qpactor

import (
	"net/netip"
	"slices"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/loop"
)

// This file starts listeners for datagram requests. ud_accept.go answers those requests.

// ListenEndpoints answers [DialEndpoint] and [Endpoint.Resolve] at "host:port". [Listen] describes
// the forms that the address can take.
//
// The first request to each local address opens an endpoint there, which then serves any number of
// peers. If that endpoint ends, the next request opens another. With config.PerRequest, each
// request gets an endpoint of its own. Endpoints carry on when the listener is closed.
func ListenEndpoints(l *loop.Loop, address string, config EndpointConfig, handler EndpointHandler) (*Listener, error) {
	s, err := newEndpointSettings(config, handler)
	if err != nil {
		return nil, &Error{Op: "listen", Err: err}
	}
	defer s.namespace.release()
	ln, err := listen(l, address, listenerSpec{
		space:   s.Space,
		family:  s.Family,
		prepare: func(id *cmevents.ID) error { return s.checkListener(l, id) },
		admit: func(ln *Listener, request cmevents.Event) {
			if err := ln.admitEndpointRequest(l, s, request); err != nil {
				ln.refuseEndpointRequest(request, err)
			}
		},
	})
	if err != nil {
		return nil, err
	}
	s.namespace.holdUntil(ln.Done())
	return ln, nil
}

// Listen lets peers find the endpoint, with [DialEndpoint] or [Endpoint.Resolve], at that port of
// its address. Port 0 picks one. The listener stops when it is closed, or when the endpoint ends.
func (e *Endpoint) Listen(port uint16) (*Listener, error) {
	if err := e.refusal(); err != nil {
		return nil, err
	}
	address := netip.AddrPortFrom(e.local.Addr(), port).String()
	spec := listenerSpec{
		space:   e.settings.Space,
		family:  cmevents.AnyFamily,
		prepare: func(id *cmevents.ID) error { return e.settings.checkListener(e.loop, id) },
		admit:   e.takeSharedRequest,
	}
	var ln *Listener
	err := e.namespace.Do(func() (err error) {
		ln, err = listen(e.loop, address, spec)
		return err
	})
	if err != nil {
		return nil, err
	}

	e.actor.Lock()
	defer e.actor.Unlock()
	if e.life.HasStopped() {
		// The teardown has begun meanwhile, and knows nothing of this listener.
		(*listenerMember)(ln).Abort(e.room.Refusal())
		return nil, e.room.Refusal()
	}
	e.listeners = slices.DeleteFunc(e.listeners, func(old *Listener) bool { return old.Err() != nil })
	e.listeners = append(e.listeners, ln)
	return ln, nil
}

// checkListener fails if the settings would fail every request to a listener with that id.
func (s *endpointSettings) checkListener(l *loop.Loop, id *cmevents.ID) error {
	limit := id.PrivateDataLimits().Accept
	err := checkDataLength("the length of Config.PrivateData", s.PrivateData, limit, "a datagram acceptance")
	if err != nil {
		return err
	}
	return checkSomeDeviceFits(l, id, func(device *queues.Traits) error {
		// These two affect only the defaults, which always fit.
		const mtu, endpoints = 1024, 1
		_, err := s.fitTo(device, mtu, endpoints)
		return err
	})
}
