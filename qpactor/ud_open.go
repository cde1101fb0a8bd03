package qpactor

import (
	"context"
	"errors"
	"net/netip"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file opens an endpoint, in the order in which that happens. A function that may block runs
// as a step, off the reactor (core_step.go). The other functions after startEndpoint run on the
// reactor.

// OpenEndpoint opens an endpoint on config.LocalAddr. The endpoint finds peers with
// [Endpoint.Resolve] or [Endpoint.PeerAt], and peers find it after [Endpoint.Listen]. Callbacks can
// begin before OpenEndpoint returns. A callback may call it, unless the loop is inline.
//
// A device without UD, such as kernel iWARP, gives [errors.ErrUnsupported].
func OpenEndpoint(l *loop.Loop, config EndpointConfig, handler EndpointHandler) (*Endpoint, error) {
	e, err := openEndpoint(l, config, handler)
	if err != nil {
		return nil, &Error{Op: "open endpoint", Err: err}
	}
	return e, nil
}

func openEndpoint(l *loop.Loop, config EndpointConfig, handler EndpointHandler) (*Endpoint, error) {
	s, err := newEndpointSettings(config, handler)
	if err != nil {
		return nil, err
	}
	// This ends only this call's own hold on the namespace. The endpoint takes another when it
	// joins.
	defer s.namespace.release()
	if err := reactorOf(l).MayWait(); err != nil {
		return nil, err
	}
	e, err := startEndpoint(l, s, s.LocalAddr, nil)
	if err != nil {
		return nil, err
	}
	return e, e.awaitOpen(context.Background(), context.Cause)
}

// startEndpoint begins to open an endpoint on addr, or on the default address, and does not wait.
// listener is nil unless the endpoint is for a listener's requests.
func startEndpoint(l *loop.Loop, s *endpointSettings, addr netip.Addr, listener *Listener) (*Endpoint, error) {
	id, err := reactorOf(l).NewID(s.Space)
	if err != nil {
		return nil, err
	}
	e := newEndpoint(l, s, id, listener)
	if err := e.join(); err != nil {
		return nil, errors.Join(err, id.Close())
	}
	e.reactor.Post(func() {
		e.runStep(e.reactor.Lanes.Setup, func() error { return e.bind(addr) }, e.build)
	})
	return e, nil
}

// bind gives the endpoint's id its device. It may block.
func (e *Endpoint) bind(addr netip.Addr) (err error) {
	if !addr.IsValid() || addr.IsUnspecified() {
		addr, err = defaultAddr(e.reactor.Provider, e.settings.Family)
		if err != nil {
			return err
		}
	}
	return e.bindID(e.id, addr)
}

func (e *Endpoint) bindID(id *cmevents.ID, addr netip.Addr) error {
	if err := setTOS(id, e.settings.TOS); err != nil {
		return err
	}
	return id.Bind(netip.AddrPortFrom(addr, 0))
}

// build opens an endpoint whose id has its device.
func (e *Endpoint) build() {
	e.runStep(e.reactor.Lanes.Setup, e.fitToDevice, func() { e.startQP(e.announce) })
}

// fitToDevice opens the id's device, and sizes the queues for its port. It may block.
func (e *Endpoint) fitToDevice() error {
	if err := e.acquireDevice(); err != nil {
		return err
	}
	e.portNumber = max(e.id.Port(), 1)
	e.followInterface()
	port, err := e.currentPort()
	if err != nil {
		return err
	}
	e.port.hadAddress = hasAddress(&port.PortInfo, e.local.Addr())
	if port.State < verbs.PortActive {
		// The endpoint gets no port events until it has its QP, so it must look again then.
		e.port.stale.Store(true)
	}

	endpoints := int(e.reactor.Counters.Endpoints.Load())
	e.spec, err = e.settings.fitTo(&e.device.Traits, max(port.ActiveMTU, 1), endpoints)
	if err != nil {
		return err
	}
	e.port.mtu.Store(int32(e.spec.RecvSize))
	attr, _, err := e.id.QPAttr(verbs.StateInit)
	e.qkey = attr.QKey
	if e.peer.QPNumber != 0 {
		e.peer = e.resolvedPeer(e.peer)
	}
	return err
}

// startQP makes the QP and posts its receives. It then calls next, if the opening can go on.
func (e *Endpoint) startQP(next func()) {
	createQP := func() error { return e.createLink((*endpointEvents)(e)) }
	e.runStep(e.reactor.Lanes.Setup, createQP, func() {
		e.link.KeepDatagrams(e.countDropped)
		if e.startLink() {
			next()
		}
	})
}

// announce opens the endpoint, or stops it if it is too late for that.
func (e *Endpoint) announce() {
	if !e.open() {
		e.stop(nil)
		return
	}
	e.reactor.Log.Debug("endpoint opened", zap.Stringer("actor", e))
	e.reactor.SweepWithin(&e.sweep, e.settings.IdleTimeout)
	if e.port.stale.Load() {
		e.reviewPort()
	}
	e.opening.end()
}

// CMEvent takes one of the connection manager's events for the endpoint's id.
func (v *endpointEvents) CMEvent(event cmevents.Event) {
	e := (*Endpoint)(v)
	e.observeCMEvents(event)
	if event.Group.IsValid() {
		e.handleGroupEvent(event)
	}
	switch event.Type {
	case cmevents.EventDeviceRemoval:
		e.deviceRemoved()
	case cmevents.EventAddrChange:
		e.portChanged()
	default:
	}
}

func (e *Endpoint) observeCMEvents(events ...cmevents.Event) {
	for i := range events {
		observe(&e.core, e.settings.OnCMEvent, e, &events[i])
	}
}
