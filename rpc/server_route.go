package rpc

import (
	"sync"

	"github.com/rdmaloop/rdmaloop/loop"
)

// route is how a server serves one method.
type route struct {
	handler Handler
	inline  bool
	// spawners has a *loop.Spawner for each *loop.Loop, so that a method that blocks costs no other its speed.
	spawners sync.Map
}

func (s *Server) routeOf(method Method) *route {
	if r := (*s.routes.Load())[method]; r != nil {
		return r
	}
	return &s.noRoute
}

// job is a Call as a spawner sees it.
type job Call

func (j *job) Run() { (*Call)(j).run() }

// start has the handler serve call. It runs as a callback of the call's connection.
func (r *route) start(call *Call) {
	call.handler = r.handler
	switch {
	case r.inline:
		call.run()
	case call.weight > 0 || call.offer != nil:
		// Bulk takes long, however quick the method's small requests are.
		go call.run()
	default:
		r.spawnerOn(call.link.conn.Loop()).Go((*job)(call))
	}
}

func (r *route) spawnerOn(l *loop.Loop) *loop.Spawner {
	spawner, known := r.spawners.Load(l)
	if !known {
		spawner, _ = r.spawners.LoadOrStore(l, l.NewSpawner())
	}
	return spawner.(*loop.Spawner)
}
