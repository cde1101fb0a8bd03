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
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/timeouts"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Endpoint is a UD QP, together with the actor that runs its callbacks. It exchanges datagrams of
// up to one MTU with any number of peers. Datagrams may be lost or reordered, and are not sent
// again. An Endpoint comes from [OpenEndpoint], [DialEndpoint] or [ListenEndpoints]. Any goroutine
// may call its methods.
type Endpoint struct {
	endpointHandle
	core

	// The lock guards these fields.
	outbox datagramOutbox
	groups groups
	// heldReceives counts the receives that have completed and have not been posted again.
	heldReceives int
	// inboxBytes is about how much memory the datagrams in the inbox take.
	inboxBytes int
	// listeners came from Endpoint.Listen, and stop when the endpoint does.
	listeners []*Listener

	// These fields belong to the reactor. unanswered is the request for which a PerRequest endpoint
	// was made, until the endpoint sends its acceptance.
	repair     repair
	clocks     timeouts.Endpoint
	unanswered *EndpointRequest

	// These fields are set before the user sees the endpoint. listener is nil unless a listener
	// made the endpoint.
	settings   *endpointSettings
	listener   *Listener
	portNumber uint8
	qkey       uint32
	peer       Peer

	port         endpointPort
	handleTimers handleTimers
	// dropped is atomic because the provider adds to it, from any goroutine.
	dropped atomic.Uint64
}

// endpointHandle lets package mcast reach an Endpoint's groups, which are not in its public API.
type endpointHandle = handle.Of[multicast.Endpoint[Datagram]]

// endpointEvents is an Endpoint as the reactor sees it. It implements events.
type endpointEvents Endpoint

func newEndpoint(l *loop.Loop, s *endpointSettings, id *cmevents.ID, listener *Listener) *Endpoint {
	e := &Endpoint{settings: s, listener: listener}
	const inline = false
	e.init(l, id, e, (*endpointEvents)(e), inline)
	e.endpointHandle = handle.To[multicast.Endpoint[Datagram]]((*endpointGroups)(e))
	e.hasOnOpen = s.OnOpen != nil
	e.hasOnClose = s.OnClose != nil
	e.room = flow.NewRoom(flow.Config{HighWater: s.HighWater, HasOnWritable: s.OnWritable != nil})
	e.outbox.init(s.MaxHandles)
	e.handleTimers.lifetime = handleLifetime
	e.namespace = s.namespace.Namespace
	e.opening.expectWaiter()
	return e
}

// join makes the endpoint a member of its loop, and the owner of its id. It fails if the loop is
// shutting down.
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
	if e.listener != nil {
		e.listener.actors.Add(-1)
	}
	// This comes last, so that whoever sees Stats fall finds room at the listener.
	e.reactor.Counters.Endpoints.Add(-1)
}

func (e *Endpoint) onOpen()     { e.settings.OnOpen(e) }
func (e *Endpoint) onWritable() { e.settings.OnWritable(e) }

func (e *Endpoint) onClose(cause error) {
	level := closeLevel(endingOf(cause))
	e.reactor.Log.Log(level, "endpoint closed", zap.Stringer("actor", e), zap.Error(cause))
	if cause != nil {
		cause = e.errorOf("endpoint at", cause)
	}
	if e.settings.OnClose != nil {
		e.settings.OnClose(e, cause)
	}
}

func (e *Endpoint) refusalFor(closed *closedError) error { return e.errorOf("use endpoint at", closed) }

func (e *Endpoint) errorOf(op string, cause error) error {
	return &Error{Op: fmt.Sprintf("%s %s", op, e.local.Addr()), Err: cause}
}

// LocalAddr returns the endpoint's IP address.
func (e *Endpoint) LocalAddr() netip.Addr { return e.local.Addr() }

// QPNumber returns the number that peers send to. During the OnRequest of a PerRequest endpoint it
// returns 0, because the QP has not been made yet.
func (e *Endpoint) QPNumber() uint32 {
	if qp := e.QP(); qp != nil {
		return qp.Number()
	}
	return 0
}

// QKey returns the key that a datagram must carry to be received.
func (e *Endpoint) QKey() uint32 { return e.qkey }

// MTU returns the size of the largest datagram. It follows the port's active MTU, but never grows
// beyond the MTU with which the endpoint opened.
func (e *Endpoint) MTU() int { return int(e.port.mtu.Load()) }

// Peer returns the QP that [DialEndpoint] found. On any other endpoint it returns the zero value.
func (e *Endpoint) Peer() Peer { return e.peer }

// PrivateData returns what the peer sent with its acceptance of a dial, or with the request for
// which a PerRequest endpoint was made. InfiniBand and RoCE pad these bytes with zeros. The caller
// must not change them.
func (e *Endpoint) PrivateData() []byte { return e.peerData }

// Loop returns the loop that the endpoint runs on.
func (e *Endpoint) Loop() *loop.Loop { return e.loop }

// Memory returns the source of buffers for [Endpoint.SendBuffer] and [Endpoint.SendParts].
func (e *Endpoint) Memory() Memory { return e.memory() }

// ID returns the endpoint's CM id. The endpoint closes it.
func (e *Endpoint) ID() *cmevents.ID { return e.id }

// QP returns the endpoint's queue pair, or nil if there is none yet. You may query or modify it,
// but must not post to it. The endpoint closes it.
func (e *Endpoint) QP() *verbs.QP { return e.qp() }

// String names the endpoint by its address and QP number.
func (e *Endpoint) String() string {
	return fmt.Sprintf("endpoint at %s QP %d", e.id.LocalAddr().Addr(), e.QPNumber())
}

// Do runs f in line with the endpoint's callbacks, after OnOpen and before OnClose. It does not
// wait for f. It fails with [ErrWouldBlock] while 4,096 callbacks are outstanding, counting funcs
// from Do and the done funcs of calls such as [Endpoint.FlushFunc], and with [net.ErrClosed] once
// the endpoint has ended and its datagrams are delivered.
func (e *Endpoint) Do(f func()) error { return e.do(f) }

// AfterFunc runs f after d, in line with the endpoint's callbacks. The timer stops when the
// endpoint ends.
func (e *Endpoint) AfterFunc(d time.Duration, f func()) *Timer { return e.afterFunc(d, f) }

// EndpointState returns e's own value of type T, which starts as T's zero value. Each type has its
// own value, so packages do not collide. EndpointState takes no lock, and a T that only e's
// callbacks touch needs none.
func EndpointState[T any](e *Endpoint) *T { return stateIn[T](&e.core) }

// Close ends the endpoint gracefully. It returns at once, and OnClose tells how the close went. New
// sends fail, but those that were accepted still leave, and datagrams that have arrived are still
// delivered. Peers are not told.
func (e *Endpoint) Close() error {
	e.ask(lifecycle.Close)
	return nil
}

// Abort ends the endpoint now. Datagrams that have not been sent or delivered are dropped and
// counted. OnClose gets an error that matches both [ErrAborted] and cause, unless the endpoint had
// already failed.
//
// Abort does nothing if cause is an error with which this endpoint refused a send because it was
// ending. So aborting on any failed send never spoils a graceful close.
func (e *Endpoint) Abort(cause error) { e.userAbort(cause) }
