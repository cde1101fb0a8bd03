package loop

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
)

// Group is several loops, over which qpactor.ListenGroup spreads connections. Each loop has its own
// reactor, workers, queues and buffers. Any goroutine may call any method.
type Group struct {
	loops []*Loop
	// picks counts the calls of Next.
	picks atomic.Uint64
}

// NewGroup starts size loops. If size is 0, it starts as many as GOMAXPROCS. The limits in config
// apply to each loop separately.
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

// Loops returns the group's loops, in a slice that the caller may keep.
func (g *Group) Loops() []*Loop { return slices.Clone(g.loops) }

// Next returns the group's loops in rotation, so that dials can be spread over them.
func (g *Group) Next() *Loop {
	pick := g.picks.Add(1) - 1
	return g.loops[pick%uint64(len(g.loops))]
}

// BeginShutdown begins the shutdown of every loop, and returns at once. The shutdown goes on using
// ctx, so do not defer its cancel func: see [Loop.BeginShutdown].
func (g *Group) BeginShutdown(ctx context.Context) {
	for _, l := range g.loops {
		l.BeginShutdown(ctx)
	}
}

// Shutdown shuts all the loops down side by side, waits for them, and joins their errors.
// [Loop.Shutdown] says what that involves.
func (g *Group) Shutdown(ctx context.Context) (err error) {
	g.BeginShutdown(ctx)
	for _, l := range g.loops {
		err = errors.Join(err, l.Shutdown(ctx))
	}
	return err
}

// Close shuts all the loops down, and gives their connections 5 seconds to end gracefully.
func (g *Group) Close() error { return withCloseTimeout(g.Shutdown) }
