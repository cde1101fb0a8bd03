package loop

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
)

// Group is several loops, over which qpactor.ListenGroup spreads connections.
// Each has its own reactor, workers, queues and buffers.
type Group struct {
	loops []*Loop
	turn  atomic.Uint64
}

// NewGroup starts size loops, or with 0 one for each of GOMAXPROCS. The limits in config apply to each.
func NewGroup(size int, config Config) (*Group, error) {
	if size < 0 {
		return nil, fmt.Errorf("start a group of %d loops: use 0 for one on each core", size)
	}
	if size == 0 {
		size = runtime.GOMAXPROCS(0)
	}
	g := &Group{}
	for range size {
		l, err := New(config)
		if err != nil {
			return nil, errors.Join(err, g.Close())
		}
		g.loops = append(g.loops, l)
	}
	return g, nil
}

// Loops returns the group's loops.
func (g *Group) Loops() []*Loop { return slices.Clone(g.loops) }

// Next returns each loop in turn, to spread dials.
func (g *Group) Next() *Loop { return g.loops[(g.turn.Add(1)-1)%uint64(len(g.loops))] }

// BeginShutdown is [Loop.BeginShutdown] for every loop.
func (g *Group) BeginShutdown(ctx context.Context) {
	for _, l := range g.loops {
		l.BeginShutdown(ctx)
	}
}

// Shutdown is [Loop.Shutdown] for every loop at once.
func (g *Group) Shutdown(ctx context.Context) (err error) {
	g.BeginShutdown(ctx)
	for _, l := range g.loops {
		err = errors.Join(err, l.Shutdown(ctx))
	}
	return err
}

// Close is [Loop.Close] for every loop at once.
func (g *Group) Close() error { return closeWith(g.Shutdown) }
