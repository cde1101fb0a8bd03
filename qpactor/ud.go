package qpactor

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/timeouts"
	"github.com/rdmaloop/rdmaloop/verbs"
)

type endpointHandle = handle.Of[multicast.Endpoint[Datagram]]

// Endpoint is a UD QP and its actor. It exchanges datagrams of up to one MTU
// with any number of peers. They may be lost or reordered, and are not repeated.
// It comes from [OpenEndpoint], [DialEndpoint] or [ListenEndpoints].
type Endpoint struct {
	endpointHandle
	core

	// The lock guards these.
	outbox datagramQueue
	groups groups
	// lent counts the receives that are not with the device, and mailboxBytes is the cost of the datagrams in the inbox.
	lent, mailboxBytes int
	// listeners are those from Endpoint.Listen.
	listeners []*Listener

	// These belong to the reactor. unanswered is a PerRequest endpoint's request, until that has been accepted.
	repair     repair
	clocks     timeouts.Endpoint
	unanswered *EndpointRequest

	// These are set before the user sees the endpoint. listener is nil unless one made it.
	settings   *endpointSettings
	listener   *Listener
	portNumber uint8
	qkey       uint32
	peer       Peer

	port endpointPort
	// dropped is atomic because the provider adds to it.
	dropped atomic.Uint64
}

// endpointEvents is an Endpoint as the reactor sees it.
type endpointEvents Endpoint

func newEndpoint(l *loop.Loop, set *endpointSettings, id *cmevents.ID, listener *Listener) *Endpoint {
	e := &Endpoint{settings: set, listener: listener}
	e.init(l, id, e, (*endpointEvents)(e), false)
	e.endpointHandle = handle.To[multicast.Endpoint[Datagram]]((*endpointGroups)(e))
	e.hasOnOpen = set.OnOpen != nil
	e.hasOnClose = set.OnClose != nil
	e.room = flow.NewRoom(flow.Config{HighWater: set.HighWater, HasOnWritable: set.OnWritable != nil})
	e.outbox.handles = ahcache.New(set.MaxHandles)
	e.outbox.parked, e.outbox.silentPaths = map[*ahcache.Entry]*parking{}, map[verbs.AHAttr]struct{}{}
	e.namespace = set.namespace.Namespace
	e.opening.expectWaiter()
	return e
}

// join fails if the loop is shutting down. Otherwise the endpoint owns its id.
func (e *Endpoint) join() error {
	e.actor.Lock()
	defer e.actor.Unlock()
	if err := e.joinLoop((*endpointEvents)(e)); err != nil {
		return err
	}
	e.settings.namespace.hold()
	e.reactor.Counters.Endpoints.Add(1)
	if e.listener != nil {
		e.listener.actors.Add(1)
	}
	return nil
}

func (e *Endpoint) leaveLimits() {
	e.settings.namespace.release()
	e.reactor.Counters.Endpoints.Add(-1)
	if e.listener != nil {
		e.listener.actors.Add(-1)
	}
}

func (e *Endpoint) onOpen()     { e.settings.OnOpen(e) }
func (e *Endpoint) onWritable() { e.settings.OnWritable(e) }

func (e *Endpoint) onClose(cause error) {
	e.reactor.Log.Log(closeLevel(endingOf(cause)), "endpoint closed", zap.Stringer("actor", e), zap.Error(cause))
	if cause != nil {
		cause = e.errorOf("endpoint at", cause)
	}
	if e.settings.OnClose != nil {
		e.settings.OnClose(e, cause)
	}
}

func (e *Endpoint) refusalFor(closed *closedError) error { return e.errorOf("use endpoint at", closed) }

// LocalAddr returns the endpoint's IP address.
func (e *Endpoint) LocalAddr() netip.Addr { return e.local.Addr() }

// QPNumber returns the number that peers send to. In a PerRequest endpoint's OnRequest it is still 0.
func (e *Endpoint) QPNumber() uint32 {
	if qp := e.QP(); qp != nil {
		return qp.Number()
	}
	return 0
}

// QKey returns the key that a datagram must carry to be received.
func (e *Endpoint) QKey() uint32 { return e.qkey }

// MTU returns the size of the largest datagram: the port's active MTU, or what that was when the endpoint opened if it has grown.
func (e *Endpoint) MTU() int { return int(e.port.mtu.Load()) }

// Peer returns the QP that [DialEndpoint] found. On other endpoints it is the zero value.
func (e *Endpoint) Peer() Peer { return e.peer }

// PrivateData returns what came with the acceptance of a dial, or with the request
// of a PerRequest endpoint. InfiniBand and RoCE pad it with zeros. Do not change it.
func (e *Endpoint) PrivateData() []byte { return e.peerData }

// Loop returns the loop that the endpoint runs on.
func (e *Endpoint) Loop() *loop.Loop { return e.loop }

// Memory returns where buffers for SendBuffer come from.
func (e *Endpoint) Memory() Memory { return Memory{e.device, e.loop} }

// ID returns the CM id below the endpoint, which the endpoint closes.
func (e *Endpoint) ID() *cmevents.ID { return e.id }

// QP returns the queue pair below the endpoint, or nil if there is none yet.
// Query or modify it, but do not post to it. The endpoint closes it.
func (e *Endpoint) QP() *verbs.QP { return e.qp() }

// String names the endpoint by its address and QP number.
func (e *Endpoint) String() string {
	return fmt.Sprintf("endpoint at %s QP %d", e.id.LocalAddr().Addr(), e.QPNumber())
}

func (e *Endpoint) errorOf(op string, cause error) error {
	return &Error{Op: fmt.Sprintf("%s %s", op, e.local.Addr()), Err: cause}
}

// Do runs f in line with the endpoint's callbacks. It fails as [Conn.Do] does.
func (e *Endpoint) Do(f func()) error { return e.do(f) }

// AfterFunc runs f after d, in line with the endpoint's callbacks. The endpoint's end stops it.
func (e *Endpoint) AfterFunc(d time.Duration, f func()) *Timer { return e.afterFunc(d, f) }

// EndpointState is [State] for an endpoint.
func EndpointState[T any](e *Endpoint) *T { return stateIn[T](&e.core) }

// Close ends the endpoint gracefully, and returns at once; OnClose tells how it
// went. New sends fail, accepted ones still leave, and datagrams that have
// arrived are still delivered. Peers are not told.
func (e *Endpoint) Close() error {
	e.ask(lifecycle.Close)
	return nil
}

// Abort ends the endpoint now, as [Conn.Abort] does. Datagrams not yet sent or delivered are dropped and counted.
func (e *Endpoint) Abort(cause error) { e.userAbort(cause) }

// EndpointStats is an endpoint's counters and levels at one instant.
type EndpointStats struct {
	// A datagram counts as sent when the device is done with it, and as received when it enters the mailbox.
	DatagramsSent, BytesSent         uint64
	DatagramsReceived, BytesReceived uint64
	// Dropped counts datagrams that arrived and were not delivered: the mailbox or the embedded provider's socket was full,
	// the receive failed, or the endpoint was aborted. An RDMA device does not say what it drops for want of a receive.
	Dropped uint64
	// Unsent counts datagrams that were accepted and did not leave. The loop's Dropped includes both.
	Unsent uint64
	// Recoveries counts the times that the QP was brought back from an error state.
	Recoveries uint64

	// Stage is as in [ConnStats].
	Stage Stage
	// Queued is the datagrams that have no result yet, InFlight of them with the device,
	// and QueuedBytes what they count against HighWater: their bytes, and 64 more for each.
	// Those that wait for a silent host count for nothing.
	Queued, InFlight, QueuedBytes int
	// Undelivered is the datagrams that wait for OnDatagram, and Callbacks the timers, funcs and results that wait.
	Undelivered, Callbacks int
	// Handles is the address handles held or being made, and HandlesMade all that ever were.
	Handles     int
	HandlesMade uint64
}

// Stats returns the endpoint's figures.
func (e *Endpoint) Stats() EndpointStats {
	e.actor.Lock()
	defer e.actor.Unlock()
	return EndpointStats{
		Stage:         Stage(e.life.Stage()),
		DatagramsSent: e.outbox.sent, BytesSent: e.outbox.bytes,
		DatagramsReceived: e.inbox.messages, BytesReceived: e.inbox.bytes,
		Dropped: e.dropped.Load(), Unsent: e.outbox.unsent, Recoveries: e.repair.count,
		Queued: e.outbox.outstanding(), InFlight: e.outbox.flying.Len(), QueuedBytes: e.room.Queued(),
		Undelivered: e.inbox.arrivals.Len(), Callbacks: e.actor.Tasks(),
		Handles: e.outbox.handles.Len(), HandlesMade: e.outbox.handlesMade,
	}
}
