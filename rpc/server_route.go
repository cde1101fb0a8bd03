package rpc

import (
	"context"
	"maps"
	"sync"
	"time"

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
// does not limit how many clients it serves at once.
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

// dispatch finds an admitted call's handler, and starts the call or puts it in line. It is called
// from OnMessage.
func (c *serverConn) dispatch(call *Call) {
	call.route = c.session.server.routeOf(call.Method)
	c.hasHadOffer = c.hasHadOffer || call.offer != nil
	mayCarryTransfers := c.hasHadOffer || c.session.hasRails()
	// On an Inline loop the user counts on such handlers never overlapping, and they cannot wait.
	if mayCarryTransfers && !c.actor.Loop().Inline() && c.line.add(call) {
		return
	}
	call.start()
}

// start runs the call's handler, or arranges for it to run.
func (c *Call) start() {
	needsReceipts := c.offer != nil && c.conn.session.hasRails()
	switch {
	case c.route.inline:
		c.run()
	case c.bulkBytes > 0 || c.Offered() > longTransfer || needsReceipts:
		// Such a request takes long, however quick the method's others are.
		go c.run()
	default:
		c.spawner().Go((*callJob)(c))
	}
}

func (c *Call) spawner() *loop.Spawner {
	if c.offer != nil {
		return c.route.withOffer.on(c.conn.actor.Loop())
	}
	return c.route.withoutOffer.on(c.conn.actor.Loop())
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

func (j *callJob) Waited() time.Duration {
	if j.offer == nil {
		return 0
	}
	return time.Duration(j.offer.waited.Load())
}
