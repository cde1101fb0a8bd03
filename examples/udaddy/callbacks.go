package main

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// endpointState belongs to one endpoint. Only that endpoint's callbacks touch it.
type endpointState struct {
	peer           qpactor.Peer
	sent, received int
}

func (x *exchange) handler() qpactor.EndpointHandler {
	return qpactor.EndpointHandler{
		OnRequest:  x.onRequest,
		OnOpen:     x.onOpen,
		OnDatagram: x.onDatagram,
		OnWritable: x.send,
		// An endpoint must last for the whole run, so even a graceful close ends any wait.
		OnClose: func(_ *qpactor.Endpoint, err error) { x.fail(err) },
	}
}

// onRequest accepts the first -c requests. The library rejects a request that is left unanswered.
func (x *exchange) onRequest(r *qpactor.EndpointRequest) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.accepted == x.Connections {
		return
	}
	if err := x.accept(r); err != nil {
		fmt.Println("udaddy: failing connection request")
		x.fail(err)
		return
	}
	x.accepted++
}

func (x *exchange) accept(r *qpactor.EndpointRequest) error {
	if err := x.checkMTU(r.MTU()); err != nil {
		return err
	}
	_, err := r.Accept(nil)
	return err
}

func (x *exchange) onOpen(e *qpactor.Endpoint) {
	// A client knows its peer from the dial. A server learns its peer from the first datagram.
	qpactor.EndpointState[endpointState](e).peer = e.Peer()
	x.mu.Lock()
	defer x.mu.Unlock()
	x.endpoints = append(x.endpoints, e)
	x.opened.Add()
}

func (x *exchange) onDatagram(e *qpactor.Endpoint, d qpactor.Datagram) {
	state := qpactor.EndpointState[endpointState](e)
	if x.IsServer() && state.received == 0 {
		state.peer = d.From
		// The C tool expects its replies at the QP whose number it sends as immediate data.
		if d.HasImmediate {
			state.peer.QPNumber = d.Immediate
		}
	}
	state.received++
	if state.received <= x.Messages() {
		x.received.Add()
	}
}

// send queues the endpoint's remaining datagrams. If the send queue fills up it returns, and the
// library calls it again, as OnWritable, when there is room.
func (x *exchange) send(e *qpactor.Endpoint) {
	err := x.sendAndFlush(e)
	if err != nil && !errors.Is(err, qpactor.ErrWouldBlock) {
		x.fail(err)
	}
}

func (x *exchange) sendAndFlush(e *qpactor.Endpoint) error {
	state := qpactor.EndpointState[endpointState](e)
	ownNumber := e.QPNumber()
	for state.sent < x.Messages() {
		if err := e.SendImmediate(state.peer, x.payload, ownNumber); err != nil {
			return err
		}
		state.sent++
	}
	return e.FlushFunc(func(err error) {
		if err != nil {
			x.fail(err)
		}
		x.flushed.Add()
	})
}
