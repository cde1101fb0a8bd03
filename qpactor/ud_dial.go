package qpactor

import (
	"bytes"
	"context"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
)

// DialEndpoint asks the listener at "host:port" for its QP, and opens an endpoint on the device
// that leads there. [Endpoint.Peer] returns the answer. No connection is made, so neither side
// learns when the other has gone.
//
// It waits, tries a name's addresses, and fails in the same ways as [Dial].
func DialEndpoint(
	ctx context.Context, l *loop.Loop, address string, config EndpointConfig, handler EndpointHandler,
) (*Endpoint, error) {
	s, err := newEndpointSettings(config, handler)
	if err != nil {
		return nil, dialFailed(l, netip.AddrPort{}, err)
	}
	// This ends only the dial's own hold on the namespace. An endpoint takes another when it joins.
	defer s.namespace.release()
	d := s.dialer(l, s.LocalAddr)
	return dial(ctx, d, address, func(ctx context.Context, remote netip.AddrPort) (*Endpoint, error) {
		return s.dialOnce(ctx, d, remote)
	})
}

func (s *endpointSettings) dialer(l *loop.Loop, from netip.Addr) *dialer {
	return &dialer{
		loop:      l,
		space:     s.Space,
		family:    s.Family,
		from:      from,
		tos:       s.TOS,
		timeout:   s.HandshakeTimeout,
		namespace: s.namespace.Namespace,
		// Resolve makes no QP, and should not wait on the set-up lane behind those who do.
		lane: reactorOf(l).Lanes.Blocking,
	}
}

func (s *endpointSettings) dialOnce(ctx context.Context, d *dialer, remote netip.AddrPort) (e *Endpoint, err error) {
	err = d.attempt(ctx, func(ctx context.Context, a *attempt) error {
		answer, err := a.askForQP(ctx, remote, s.PrivateData)
		if err != nil {
			return err
		}
		e = newEndpoint(d.loop, s, a.id, nil)
		e.peer = Peer(answer.UD)
		e.peerData = answer.PrivateData
		return a.handOver(ctx, e, (*endpointEvents)(e))
	})
	return e, err
}

func (e *Endpoint) finishDial() { e.build() }

// awaitDial does not blame the peer if ctx ends, because the peer has already answered.
func (e *Endpoint) awaitDial(ctx context.Context) error { return e.awaitOpen(ctx, context.Cause) }

// Resolve asks the listener at "host:port" for its QP, so that one endpoint can talk to many
// servers. It sends privateData, of up to 180 bytes, and returns the private data of the
// acceptance. It waits, tries a name's addresses, and fails in the same ways as [Dial].
func (e *Endpoint) Resolve(
	ctx context.Context, address string, privateData []byte,
) (peer Peer, reply []byte, err error) {
	if err := e.refusal(); err != nil {
		return Peer{}, nil, err
	}
	var answer cmevents.Event
	d := e.settings.dialer(e.loop, e.local.Addr())
	remote, err := d.tryAddresses(ctx, address, func(ctx context.Context, remote netip.AddrPort) error {
		return d.attempt(ctx, func(ctx context.Context, a *attempt) (err error) {
			answer, err = a.askForQP(ctx, remote, privateData)
			e.observeCMEvents(a.seen...)
			return err
		})
	})
	if err != nil {
		return Peer{}, nil, &Error{Op: "resolve", Addr: remote, Err: err}
	}
	return e.resolvedPeer(Peer(answer.UD)), answer.PrivateData, nil
}

// askForQP sends a request to a datagram listener, and returns the event that brings its answer.
func (a *attempt) askForQP(ctx context.Context, remote netip.AddrPort, privateData []byte) (cmevents.Event, error) {
	limit := a.id.PrivateDataLimits().Connect
	if err := checkDataLength("the length of the private data", privateData, limit, "a datagram request"); err != nil {
		return cmevents.Event{}, err
	}
	if err := a.findRoute(ctx, remote); err != nil {
		return cmevents.Event{}, err
	}
	// The call can outlast a dial that is given up, and privateData is the caller's again by then.
	param := cmevents.ConnParam{PrivateData: bytes.Clone(privateData)}
	a.startCall(func(id *cmevents.ID) error { return id.Connect(param) })
	return a.await(ctx, "connect", cmevents.EventEstablished)
}
