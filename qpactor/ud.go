package qpactor

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/internal/udhook"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

type endpointHandle = handle.Of[udhook.Host]

// Endpoint is a UD QP and its actor. It exchanges datagrams of up to one MTU
// with any number of peers. They may be lost or reordered, and are not repeated.
// It comes from [OpenEndpoint], [DialEndpoint] or [ListenEndpoints].
type Endpoint struct {
	endpointHandle
	// box's lock guards every field but those marked otherwise.
	box   actor.Actor
	dirty reactor.Dirty
	r     *reactor.Reactor
	set   *endpointSettings
	link  *reactor.Link
	phase phase
	// marked is set while the reactor has yet to flush.
	marked bool
	in     mailbox
	out    sendQueue
	life   endpointLife
	repair repair
	timers actor.Timers

	// These are set before the user sees the endpoint, and never change.
	loop       *loop.Loop
	id         *cmevents.ID
	device     *reactor.Device
	spec       reactor.LinkSpec
	local      netip.AddrPort
	portNumber uint8
	qkey       uint32
	peer       Peer
	peerData   []byte

	port       atomic.Pointer[verbs.PortInfo]
	refreshing atomic.Bool
	guest      atomic.Pointer[udhook.Guest]
	state      atomic.Pointer[stateEntry]
}

// The interfaces of other layers are met by these views of an Endpoint, which keeps their methods out of its API.
type (
	endpointActor   Endpoint
	endpointReactor Endpoint
	endpointMember  Endpoint
	endpointHost    Endpoint
)

// newEndpoint fails if the loop is shutting down. Otherwise the endpoint owns
// id, and waits for a step that the caller must end with stepDone.
func newEndpoint(l *loop.Loop, set *endpointSettings, id *cmevents.ID, prepare func(*Endpoint)) (*Endpoint, error) {
	e := &Endpoint{r: reactorOf(l), loop: l, set: set, id: id}
	e.endpointHandle = handle.To[udhook.Host]((*endpointHost)(e))
	e.box.Init(e.r.Scheduler, (*endpointActor)(e))
	e.dirty.Flusher = (*endpointReactor)(e)
	e.out.handles = ahcache.New(set.MaxHandles)
	e.life.busy, e.life.ready = 1, make(chan struct{})
	prepare(e)

	e.box.Lock()
	defer e.box.Unlock()
	if err := e.r.Join((*endpointMember)(e)); err != nil {
		return nil, err
	}
	e.r.Counters.Endpoints.Add(1)
	e.r.Route(id, (*endpointReactor)(e))
	return e, nil
}

// touch has the reactor flush the endpoint. The lock must be held.
func (e *Endpoint) touch() {
	if !e.marked {
		e.marked = true
		e.r.MarkDirty(&e.dirty)
	}
}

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

// MTU returns the size of the largest datagram: the port's active MTU when the endpoint opened.
func (e *Endpoint) MTU() int { return e.spec.RecvSize }

// Peer returns the QP that [DialEndpoint] found. On other endpoints it is the zero value.
func (e *Endpoint) Peer() Peer { return e.peer }

// PrivateData returns what came with the acceptance of a dial, or with the request
// of a PerRequest endpoint. InfiniBand and RoCE pad it with zeros. Do not change it.
func (e *Endpoint) PrivateData() []byte { return e.peerData }

// Loop returns the loop that the endpoint runs on.
func (e *Endpoint) Loop() *loop.Loop { return e.loop }

// Memory returns where buffers for SendBuffer come from.
func (e *Endpoint) Memory() Memory { return Memory{e.device} }

// ID returns the CM id below the endpoint, which the endpoint closes.
func (e *Endpoint) ID() *cmevents.ID { return e.id }

// QP returns the queue pair below the endpoint, or nil if there is none yet.
// Query or modify it, but do not post to it. The endpoint closes it.
func (e *Endpoint) QP() *verbs.QP {
	e.box.Lock()
	defer e.box.Unlock()
	if e.link == nil {
		return nil
	}
	return e.link.QP
}

// String names the endpoint by its address and QP number.
func (e *Endpoint) String() string {
	return fmt.Sprintf("endpoint at %s QP %d", e.id.LocalAddr().Addr(), e.QPNumber())
}

func (e *Endpoint) errorOf(op string, cause error) error {
	return &Error{Op: fmt.Sprintf("%s %s", op, e.local.Addr()), Err: cause}
}

// Do runs f in line with the endpoint's callbacks. It fails as [Conn.Do] does.
func (e *Endpoint) Do(f func()) error {
	e.box.Lock()
	defer e.box.Unlock()
	if e.backlog() >= actor.MaxTasks {
		e.out.blocked = true
		return ErrWouldBlock
	}
	if !e.post(f) {
		return e.out.refusal
	}
	return nil
}

// AfterFunc runs f after d, in line with the endpoint's callbacks. The endpoint's end stops it.
func (e *Endpoint) AfterFunc(d time.Duration, f func()) *Timer {
	t := &Timer{e.timers.New(&e.box, e.post, f)}
	t.Reset(d)
	return t
}

// EndpointState is [State] for an endpoint.
func EndpointState[T any](e *Endpoint) *T { return stateIn[T](&e.state) }

func stateIn[T any](list *atomic.Pointer[stateEntry]) *T {
	for {
		first := list.Load()
		for entry := first; entry != nil; entry = entry.next {
			if value, ok := entry.value.(*T); ok {
				return value
			}
		}
		if value := new(T); list.CompareAndSwap(first, &stateEntry{value, first}) {
			return value
		}
	}
}

// post queues a callback, behind OnOpen. The lock must be held.
func (e *Endpoint) post(task func()) bool {
	if e.life.opened || e.phase == destroyed {
		return e.box.Post(task)
	}
	e.life.early = append(e.life.early, task)
	return true
}

// backlog is the callbacks that wait, and those that accepted operations will add. The lock must be held.
func (e *Endpoint) backlog() int { return e.box.Tasks() + len(e.life.early) + e.life.unanswered }

// show queues a callback that only observes, unless the actor is far behind. The lock must be held.
func (e *Endpoint) show(task func()) {
	if e.backlog() >= 8*actor.MaxTasks {
		e.r.Counters.Unheard.Add(1)
		return
	}
	e.post(task)
}

func (e *Endpoint) showCMEvent(event cmevents.Event) {
	if e.set.OnCMEvent != nil {
		(*endpointHost)(e).Show(func() { e.set.OnCMEvent(e, event) })
	}
}

func (e *Endpoint) showCompletion(wc *verbs.Completion) {
	copied := *wc
	(*endpointHost)(e).Show(func() { e.set.OnCompletion(e, copied) })
}

func (v *endpointActor) Crashed(value any, stack []byte) {
	e, cause := (*Endpoint)(v), &PanicError{value, stack}
	e.r.Log.Error("a callback panicked", zap.Stringer("actor", e), zap.Error(cause))
	e.box.Lock()
	defer e.box.Unlock()
	if e.in.delivering {
		e.consumed()
	}
	e.abortLocked(cause)
}

func (v *endpointActor) String() string { return (*Endpoint)(v).String() }

// EndpointStats is an endpoint's counters and levels at one instant.
type EndpointStats struct {
	// A datagram counts as sent when the device is done with it, and as received when it enters the mailbox.
	DatagramsSent, BytesSent         uint64
	DatagramsReceived, BytesReceived uint64
	// Dropped counts datagrams that arrived and were not delivered: the mailbox was full,
	// the receive failed, or the endpoint was aborted. What the network or the device drops is not seen.
	Dropped uint64
	// Unsent counts datagrams that were accepted and did not leave. The loop's Dropped includes both.
	Unsent uint64
	// Recoveries counts the times that the QP was brought back from an error state.
	Recoveries uint64

	// Queued is the datagrams that have no result yet, InFlight of them with the device,
	// and QueuedBytes what they count against HighWater: their bytes, and 64 more for each.
	Queued, InFlight, QueuedBytes int
	// Undelivered is the datagrams that wait for OnDatagram, and Callbacks the timers, funcs and results that wait.
	Undelivered, Callbacks int
	// Handles is the address handles held or being made, and HandlesMade all that ever were.
	Handles     int
	HandlesMade uint64
}

// Stats returns the endpoint's figures.
func (e *Endpoint) Stats() EndpointStats {
	e.box.Lock()
	defer e.box.Unlock()
	return EndpointStats{
		DatagramsSent: e.out.sent, BytesSent: e.out.bytes,
		DatagramsReceived: e.in.received, BytesReceived: e.in.bytes,
		Dropped: e.in.dropped, Unsent: e.out.unsent, Recoveries: e.repair.count,
		Queued: e.out.outstanding(), InFlight: e.out.flying.Len(), QueuedBytes: e.out.queued,
		Undelivered: e.in.arrivals.Len(), Callbacks: e.box.Tasks(),
		Handles: e.out.handles.Len(), HandlesMade: e.out.handlesMade,
	}
}
