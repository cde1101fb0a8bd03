package rpc

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/loop"
)

// Handler serves a request. It answers call once, either before it returns or later from any
// goroutine.
//
// ctx ends at the caller's deadline, when the caller cancels, when the connection ends, and when
// the call is answered. If ctx has ended and the handler has returned without answering, the
// library answers in its place.
type Handler func(ctx context.Context, call *Call)

// Handle makes handler serve method from now on. A nil handler removes the method.
//
// The handler may block, and its requests run concurrently, as if each had a goroutine of its own.
// As long as the handler has been quick, the requests run on the goroutine that polls the loop,
// which saves waking a thread. See [loop.Spawner].
func (s *Server) Handle(method Method, handler Handler) { s.setRoute(method, &route{handler: handler}) }

// HandleInline makes handler serve method from now on, as a callback of the client's connection.
// The handler must never block, because that client's other requests wait until it returns. It may
// still answer later, from another goroutine. It takes none of the loop's Workers, so their number
// does not limit how many clients it serves at once. If the client has rails, a request with an
// offer gets a goroutine all the same, because its transfers need the connection's callbacks.
//
// HandleInline neither needs nor sets loop.Config.Inline or qpactor.Config.Inline. It matters most
// on an Inline loop, where [Server.Handle] starts a goroutine for every request. On other loops
// Handle already runs a quick handler without one, and is the safer choice.
func (s *Server) HandleInline(method Method, handler Handler) {
	s.setRoute(method, &route{handler: handler, inline: true})
}

// route is a method's handler, and where that handler runs.
type route struct {
	handler Handler
	inline  bool
	// Every route has spawners of its own, so that a method that blocks does not push the other
	// methods off the polling goroutine. Requests with offers take longer, and so have theirs too.
	withoutOffer, withOffer spawners
}

func (s *Server) setRoute(method Method, r *route) {
	s.mu.Lock()
	defer s.mu.Unlock()
	routes := maps.Clone(*s.routes.Load())
	routes[method] = r
	s.routes.Store(&routes)
}

func (s *Server) routeOf(method Method) *route {
	if r := (*s.routes.Load())[method]; r != nil {
		return r
	}
	return &s.noRoute
}

// start runs the call's handler, or arranges for it to run. It is called from OnMessage of the
// call's connection.
func (r *route) start(call *Call) {
	call.handler = r.handler
	needsReceipts := call.hasOffer && call.conn.session.hasRails()
	switch {
	case r.inline && !needsReceipts:
		call.runInline()
	case call.bulkBytes > 0 || call.offered > longTransfer || needsReceipts:
		// Such a request takes long, however quick the method's others are.
		go call.run()
	case call.hasOffer:
		r.withOffer.on(call.conn.actor.Loop()).Go((*callJob)(call))
	default:
		r.withoutOffer.on(call.conn.actor.Loop()).Go((*callJob)(call))
	}
}

// runInline runs the handler within OnMessage, and so in the way of the connection's other
// callbacks. It notes that, in case the handler begins a transfer.
func (c *Call) runInline() {
	c.conn.inlineHandler.Store(uint64(goroutine.Current()))
	defer c.conn.inlineHandler.Store(0)
	c.run()
}

// spawners maps each *loop.Loop to a *loop.Spawner.
type spawners struct{ sync.Map }

func (s *spawners) on(l *loop.Loop) *loop.Spawner {
	spawner, known := s.Load(l)
	if !known {
		spawner, _ = s.LoadOrStore(l, l.NewSpawner())
	}
	return spawner.(*loop.Spawner)
}

// callJob gives a Call the methods of a loop.WaitingJob, without adding them to the public API.
type callJob Call

func (j *callJob) Run() { (*Call)(j).run() }

func (j *callJob) Waited() time.Duration { return time.Duration(j.waited.Load()) }
