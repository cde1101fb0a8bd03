package mcast

import (
	"cmp"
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

// Endpoint is a member of any number of groups, and an actor.
type Endpoint struct {
	config  Config
	handler Handler

	// binding sets the next two, for whichever of Open and OnOpen comes first.
	binding sync.Once
	ud      *qpactor.Endpoint
	groups  multicast.Endpoint[qpactor.Datagram]
}

// Open opens an endpoint that is in no group yet. Callbacks can begin before it
// returns. A callback may call it, unless the loop is inline.
//
// A device without UD, such as kernel iWARP, gives [errors.ErrUnsupported].
func Open(l *loop.Loop, config Config, handler Handler) (*Endpoint, error) {
	config.RejoinDelay = cmp.Or(config.RejoinDelay, 100*time.Millisecond)
	config.MaxRejoinDelay = max(cmp.Or(config.MaxRejoinDelay, 10*time.Second), config.RejoinDelay)
	e := &Endpoint{config: config, handler: handler}
	ud, err := qpactor.OpenEndpoint(l, qpactor.EndpointConfig{
		LocalAddr: config.LocalAddr, Space: config.Space, RecvDepth: config.RecvDepth, MailboxSize: config.MailboxSize,
		SendDepth: config.SendDepth, InlineSize: config.InlineSize, HighWater: config.HighWater,
		MaxHandles: config.MaxHandles, CloseTimeout: config.CloseTimeout, TOS: config.TOS,
	}, e.udHandler())
	if err != nil {
		return nil, err
	}
	e.bind(ud)
	return e, nil
}

func (e *Endpoint) bind(ud *qpactor.Endpoint) {
	e.binding.Do(func() {
		e.ud, e.groups = ud, handle.Get[multicast.Endpoint[qpactor.Datagram]](ud)
		e.groups.Filter(e.config.IgnoreOwn)
	})
}

func (e *Endpoint) udHandler() qpactor.EndpointHandler {
	h := &e.handler
	ud := qpactor.EndpointHandler{
		OnOpen: func(ud *qpactor.Endpoint) {
			if e.bind(ud); h.OnOpen != nil {
				h.OnOpen(e)
			}
		},
		OnDatagram: relay(e, h.OnUnicast),
		OnClose:    relay(e, h.OnClose), OnCMEvent: relay(e, h.OnCMEvent),
		OnCompletion: relay(e, h.OnCompletion), OnAsyncEvent: relay(e, h.OnAsyncEvent),
	}
	if h.OnWritable != nil {
		ud.OnWritable = func(*qpactor.Endpoint) { h.OnWritable(e) }
	}
	if h.OnSendError != nil {
		ud.OnSendError = func(_ *qpactor.Endpoint, to qpactor.Peer, err error) { h.OnSendError(e, to, err) }
	}
	return ud
}

func relay[T any](e *Endpoint, callback func(*Endpoint, T)) func(*qpactor.Endpoint, T) {
	if callback == nil {
		return nil
	}
	return func(_ *qpactor.Endpoint, value T) { callback(e, value) }
}

// Send sends a datagram to one peer, such as a [Datagram]'s From. See [qpactor.Endpoint.Send].
func (e *Endpoint) Send(to qpactor.Peer, data []byte) error { return e.ud.Send(to, data) }

// Flush waits until every datagram accepted so far has left or failed. See [qpactor.Endpoint.Flush].
func (e *Endpoint) Flush(ctx context.Context) error { return e.ud.Flush(ctx) }

// FlushFunc is [Endpoint.Flush] with a callback. See [qpactor.Endpoint.FlushFunc].
func (e *Endpoint) FlushFunc(done func(error)) error { return e.ud.FlushFunc(done) }

// Close lets the accepted datagrams leave, and then leaves all groups. It
// returns at once; OnClose tells how it went. The loop's shutdown does the same.
func (e *Endpoint) Close() error { return e.ud.Close() }

// Abort ends the endpoint now. See [qpactor.Endpoint.Abort].
func (e *Endpoint) Abort(cause error) { e.ud.Abort(cause) }

// Do runs f in line with the endpoint's callbacks. See [qpactor.Conn.Do].
func (e *Endpoint) Do(f func()) error { return e.ud.Do(f) }

// AfterFunc runs f after d, in line with the endpoint's callbacks. The endpoint's end stops it.
func (e *Endpoint) AfterFunc(d time.Duration, f func()) *qpactor.Timer { return e.ud.AfterFunc(d, f) }

// Stats returns the figures of all the endpoint's groups together.
func (e *Endpoint) Stats() qpactor.EndpointStats { return e.ud.Stats() }

// LocalAddr returns the endpoint's IP address.
func (e *Endpoint) LocalAddr() netip.Addr { return e.ud.LocalAddr() }

// QPNumber returns the number that subscribers see in a datagram's From.
func (e *Endpoint) QPNumber() uint32 { return e.ud.QPNumber() }

// MTU returns the size of the largest datagram.
func (e *Endpoint) MTU() int { return e.ud.MTU() }

// Loop returns the loop that the endpoint runs on.
func (e *Endpoint) Loop() *loop.Loop { return e.ud.Loop() }

// Memory returns where buffers for PublishBuffer come from.
func (e *Endpoint) Memory() qpactor.Memory { return e.ud.Memory() }

// ID returns the CM id below the endpoint, to query. The endpoint closes it.
func (e *Endpoint) ID() *cmevents.ID { return e.ud.ID() }

// QP returns the queue pair below the endpoint. See [qpactor.Endpoint.QP].
func (e *Endpoint) QP() *verbs.QP { return e.ud.QP() }

// String names the endpoint by its address and QP number.
func (e *Endpoint) String() string { return e.ud.String() }
