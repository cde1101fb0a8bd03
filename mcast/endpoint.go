package mcast

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Endpoint is a UD QP that can be a member of any number of groups. Its callbacks run one at a
// time.
type Endpoint struct {
	config  Config
	handler Handler

	// binding sets ud and groups. OnOpen can run before Open returns, so both call bind, and only
	// the earlier call has an effect.
	binding sync.Once
	ud      *qpactor.Endpoint
	groups  multicast.Endpoint[qpactor.Datagram]
}

// Open opens an endpoint that is in no group yet. Its callbacks can begin before Open returns. A
// callback may call Open, unless its loop has loop.Config.Inline set.
//
// A device without UD, such as kernel iWARP, gives [errors.ErrUnsupported].
func Open(l *loop.Loop, config Config, handler Handler) (*Endpoint, error) {
	e := &Endpoint{config: config, handler: handler}
	ud, err := qpactor.OpenEndpoint(l, config.endpointConfig(), e.udHandler())
	if err != nil {
		return nil, err
	}
	e.bind(ud)
	return e, nil
}

func (e *Endpoint) bind(ud *qpactor.Endpoint) {
	e.binding.Do(func() {
		e.ud = ud
		e.groups = handle.Get[multicast.Endpoint[qpactor.Datagram]](ud)
		e.groups.Filter(e.config.IgnoreOwn)
	})
}

// udHandler returns the callbacks of the UD endpoint, which call the user's Handler. A group's
// datagrams go to the callbacks that newGroup sets instead, so the UD endpoint's OnDatagram gets
// only unicast datagrams.
func (e *Endpoint) udHandler() qpactor.EndpointHandler {
	h := &e.handler
	ud := qpactor.EndpointHandler{
		OnOpen: func(ud *qpactor.Endpoint) {
			e.bind(ud)
			if h.OnOpen != nil {
				h.OnOpen(e)
			}
		},
		OnDatagram:   relay(e, h.OnUnicast),
		OnClose:      relay(e, h.OnClose),
		OnCMEvent:    relay(e, h.OnCMEvent),
		OnCompletion: relay(e, h.OnCompletion),
		OnAsyncEvent: relay(e, h.OnAsyncEvent),
	}
	if h.OnWritable != nil {
		ud.OnWritable = func(*qpactor.Endpoint) { h.OnWritable(e) }
	}
	if h.OnSendError != nil {
		ud.OnSendError = func(_ *qpactor.Endpoint, to qpactor.Peer, err error) { h.OnSendError(e, to, err) }
	}
	return ud
}

// relay turns a callback of e into one of the UD endpoint. A nil callback stays nil.
func relay[T any](e *Endpoint, callback func(*Endpoint, T)) func(*qpactor.Endpoint, T) {
	if callback == nil {
		return nil
	}
	return func(_ *qpactor.Endpoint, value T) { callback(e, value) }
}

// Send queues a copy of data as one datagram to one peer, such as a [Datagram]'s From. It never
// waits. [qpactor.Endpoint.Send] lists its errors.
func (e *Endpoint) Send(to qpactor.Peer, data []byte) error { return e.ud.Send(to, data) }

// Flush waits until every datagram accepted so far has been sent or has failed. It returns the
// first failure that no Flush has reported yet. A datagram that was sent may still be lost.
func (e *Endpoint) Flush(ctx context.Context) error { return e.ud.Flush(ctx) }

// FlushFunc starts a flush and returns at once. If it returns nil, done gets the result of
// [Endpoint.Flush] exactly once, as one of the endpoint's callbacks.
func (e *Endpoint) FlushFunc(done func(error)) error { return e.ud.FlushFunc(done) }

// Close sends the datagrams that have been accepted, and then leaves all groups. It returns at
// once, and OnClose tells how it went. The loop's shutdown closes an endpoint in the same way.
func (e *Endpoint) Close() error { return e.ud.Close() }

// Abort ends the endpoint at once. Datagrams that have not been sent or delivered are dropped and
// counted. OnClose gets [qpactor.ErrAborted] with cause, unless another cause came first.
func (e *Endpoint) Abort(cause error) { e.ud.Abort(cause) }

// Do runs f as one of the endpoint's callbacks. [qpactor.Conn.Do] lists its errors.
func (e *Endpoint) Do(f func()) error { return e.ud.Do(f) }

// AfterFunc runs f after d, as one of the endpoint's callbacks. The timer stops when the endpoint
// ends.
func (e *Endpoint) AfterFunc(d time.Duration, f func()) *qpactor.Timer { return e.ud.AfterFunc(d, f) }

// Stats returns the endpoint's counters, which cover all of its groups together.
func (e *Endpoint) Stats() qpactor.EndpointStats { return e.ud.Stats() }

// LocalAddr returns the endpoint's IP address.
func (e *Endpoint) LocalAddr() netip.Addr { return e.ud.LocalAddr() }

// QPNumber returns the number that subscribers see in a datagram's From.
func (e *Endpoint) QPNumber() uint32 { return e.ud.QPNumber() }

// MTU returns the size of the largest datagram.
func (e *Endpoint) MTU() int { return e.ud.MTU() }

// Loop returns the loop that the endpoint runs on.
func (e *Endpoint) Loop() *loop.Loop { return e.ud.Loop() }

// Memory returns the registered memory from which to get buffers for PublishBuffer.
func (e *Endpoint) Memory() qpactor.Memory { return e.ud.Memory() }

// ID returns the CM id below the endpoint. You may query it, and the endpoint closes it.
func (e *Endpoint) ID() *cmevents.ID { return e.ud.ID() }

// QP returns the queue pair below the endpoint. You may query or modify it, but must not post to
// it. The endpoint closes it.
func (e *Endpoint) QP() *verbs.QP { return e.ud.QP() }

// String names the endpoint by its address and QP number.
func (e *Endpoint) String() string { return e.ud.String() }
