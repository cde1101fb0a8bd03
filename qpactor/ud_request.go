package qpactor

import (
	"bytes"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// EndpointRequest is a peer's request for the number and the key of an endpoint's QP. It is valid
// until OnRequest returns.
type EndpointRequest struct {
	endpoint *Endpoint
	listener *Listener
	event    cmevents.Event
	local    netip.AddrPort
	remote   netip.AddrPort

	// The endpoint's lock guards these fields. reply is the private data of the answer.
	decided  bool
	accepted bool
	reply    []byte
}

func newEndpointRequest(e *Endpoint, ln *Listener, event cmevents.Event) *EndpointRequest {
	return &EndpointRequest{
		endpoint: e,
		listener: ln,
		event:    event,
		local:    event.ID.LocalAddr(),
		remote:   event.ID.RemoteAddr(),
	}
}

// LocalAddr returns the address that the peer dialled.
func (r *EndpointRequest) LocalAddr() netip.AddrPort { return r.local }

// RemoteAddr returns the peer's address. A request does not name the peer's QP, which becomes known
// only with its first datagram.
func (r *EndpointRequest) RemoteAddr() netip.AddrPort { return r.remote }

// PrivateData returns what the peer sent with its request. InfiniBand and RoCE pad these bytes with
// zeros. The caller must not change them.
func (r *EndpointRequest) PrivateData() []byte { return r.event.PrivateData }

// MTU returns the size of the largest datagram on the endpoint that would serve the peer.
func (r *EndpointRequest) MTU() int { return r.endpoint.MTU() }

// Accept accepts the request, and returns the endpoint that will serve the peer. The answer carries
// a copy of privateData, of up to 136 bytes, and is sent once OnRequest has returned. After an
// error about the data's length, the request can still be answered.
func (r *EndpointRequest) Accept(privateData []byte) (*Endpoint, error) {
	const accept = true
	if err := r.decide(accept, privateData); err != nil {
		return nil, &Error{Op: "accept", Addr: r.remote, Err: err}
	}
	return r.endpoint, nil
}

// Reject refuses the request. The peer gets a copy of privateData in a [*cmevents.RejectError].
// Rejecting is not access control: whoever knows a QP's number and key can send to it.
func (r *EndpointRequest) Reject(privateData []byte) error {
	const accept = false
	if err := r.decide(accept, privateData); err != nil {
		return &Error{Op: "reject", Addr: r.remote, Err: err}
	}
	return nil
}

// decide records the handler's decision, for the reactor to act on once OnRequest has returned.
func (r *EndpointRequest) decide(accept bool, privateData []byte) error {
	e := r.endpoint
	limit := r.event.ID.PrivateDataLimits().Accept
	lengthErr := checkDataLength("the length of the private data", privateData, limit,
		"an answer to a datagram request")
	e.actor.Lock()
	defer e.actor.Unlock()
	switch {
	case r.decided:
		return errDecided
	case lengthErr != nil:
		return lengthErr
	case accept && e.room.Refusal() != nil:
		return e.room.Refusal()
	}
	r.decided = true
	r.accepted = accept
	r.reply = bytes.Clone(privateData)
	if accept {
		e.life.HandToUser()
	}
	return nil
}

// rejection returns the private data for a peer that is turned away. That can happen even after
// Accept, if the endpoint stops, and the peer must then not get the data of the acceptance.
func (r *EndpointRequest) rejection() []byte {
	if r.accepted {
		return nil
	}
	return r.reply
}
