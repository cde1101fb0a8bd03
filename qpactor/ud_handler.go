package qpactor

import (
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// EndpointHandler is an endpoint's callbacks, any of which may be nil. The callbacks of one
// endpoint run one at a time, and those of different endpoints may run in parallel.
type EndpointHandler struct {
	// OnRequest decides on a peer's dial or Resolve. It must call the request's Accept or Reject
	// before it returns, or else the request is rejected. If OnRequest is nil, all requests are
	// accepted. It runs as a callback of the endpoint that would serve the peer.
	OnRequest func(r *EndpointRequest)
	// OnOpen comes before every other callback, except the OnRequest of a PerRequest endpoint.
	OnOpen func(e *Endpoint)
	// OnDatagram gets each datagram. The datagram's bytes are valid only until it returns.
	OnDatagram func(e *Endpoint, d Datagram)
	// OnWritable follows an ErrWouldBlock, once the send queue has drained to half of HighWater.
	OnWritable func(e *Endpoint)
	// OnSendError says that one accepted datagram did not leave, because the link is down, no path
	// was found, or the device or the host refused it. The endpoint carries on.
	OnSendError func(e *Endpoint, to Peer, err error)
	// OnClose is the last callback, and comes exactly once for every endpoint that was opened,
	// dialled or accepted. err is nil after a graceful close, and otherwise an [*Error] with the
	// first real cause.
	OnClose func(e *Endpoint, err error)

	// OnCMEvent shows the CM events of the endpoint, of its requests and of its calls of Resolve.
	// Events from before the endpoint opened are shown after OnOpen.
	OnCMEvent func(e *Endpoint, event cmevents.Event)
	// OnCompletion shows the endpoint's work completions. Not every send asks for one.
	OnCompletion func(e *Endpoint, wc verbs.Completion)
	// OnAsyncEvent shows the asynchronous events of the endpoint's QP.
	OnAsyncEvent func(e *Endpoint, event verbs.AsyncEvent)
}
