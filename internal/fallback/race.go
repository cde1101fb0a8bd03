// Package fallback is what packages rpc and rdmanet share of using a second way beside RDMA:
// racing the dials, listening on both, and explaining why unlike hosts do not meet.
// Like them, it uses only the public API.
package fallback

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Way is one way to dial a server.
type Way[Conn any] struct {
	// Server tells which ways lead to the same server. Its refusal of one ends the others.
	Server string
	// Delay is how long the way waits after the one before it has started, unless a dial fails sooner.
	Delay time.Duration
	// Dial runs on a goroutine of its own, and must return soon after ctx ends.
	Dial func(ctx context.Context) (Conn, error)
}

// Outcome is how one dial of a race ended.
type Outcome[Conn any] struct {
	// Way is the index of the way.
	Way  int
	Conn Conn
	Err  error
}

// Race starts dials one after another until one opens. One goroutine uses it, and must call End.
type Race[Conn any] struct {
	ctx     context.Context
	ways    []Way[Conn]
	discard func(Conn)
	// waiting is the ways that have not started, and due fires when the first of them should.
	waiting []int
	due     <-chan time.Time
	// running can cancel each dial that is under way and still wanted. unfinished counts the unwanted ones too.
	running    map[int]context.CancelFunc
	unfinished int
	outcomes   chan Outcome[Conn]
}

// Start begins with the first way. discard gets each connection that opens when it is no longer wanted.
func Start[Conn any](ctx context.Context, discard func(Conn), ways ...Way[Conn]) *Race[Conn] {
	r := &Race[Conn]{
		ctx: ctx, ways: ways, discard: discard,
		running: map[int]context.CancelFunc{}, outcomes: make(chan Outcome[Conn], len(ways)),
	}
	for way := range ways {
		r.waiting = append(r.waiting, way)
	}
	r.startNext()
	return r
}

func (r *Race[Conn]) startNext() {
	r.due = nil
	if len(r.waiting) == 0 {
		return
	}
	way := r.waiting[0]
	r.waiting = r.waiting[1:]
	if len(r.waiting) > 0 {
		r.due = time.After(r.ways[r.waiting[0]].Delay)
	}
	ctx, cancel := context.WithCancel(r.ctx)
	r.running[way] = cancel
	r.unfinished++
	go func() {
		defer cancel()
		conn, err := r.ways[way].Dial(ctx)
		r.outcomes <- Outcome[Conn]{way, conn, err}
	}()
}

// Next waits for a dial to end. Once one has opened no more are started, and those under way go on.
// It reports false when none is left, or when stop, which may be nil, is closed.
func (r *Race[Conn]) Next(stop <-chan struct{}) (Outcome[Conn], bool) {
	for len(r.running) > 0 {
		select {
		case <-stop:
			return Outcome[Conn]{}, false
		case <-r.due:
			r.startNext()
		case outcome := <-r.outcomes:
			if r.collect(outcome) {
				r.follow(outcome)
				return outcome, true
			}
		}
	}
	return Outcome[Conn]{}, false
}

// collect reports whether the outcome is still wanted, and otherwise disposes of it.
func (r *Race[Conn]) collect(outcome Outcome[Conn]) bool {
	r.unfinished--
	_, wanted := r.running[outcome.Way]
	delete(r.running, outcome.Way)
	if !wanted && outcome.Err == nil {
		r.discard(outcome.Conn)
	}
	return wanted
}

// follow decides what an outcome means for the other ways.
func (r *Race[Conn]) follow(outcome Outcome[Conn]) {
	if outcome.Err == nil || r.ctx.Err() != nil {
		r.waiting = nil
	} else if IsRefusal(outcome.Err) {
		r.drop(func(way int) bool { return r.ways[way].Server == r.ways[outcome.Way].Server })
	}
	r.startNext()
}

func (r *Race[Conn]) drop(unwanted func(way int) bool) {
	r.waiting = slices.DeleteFunc(r.waiting, unwanted)
	for way, cancel := range r.running {
		if unwanted(way) {
			cancel()
			delete(r.running, way)
		}
	}
}

// End cancels the dials that are under way, and waits for them. It may be repeated.
func (r *Race[Conn]) End() {
	r.drop(func(int) bool { return true })
	for r.unfinished > 0 {
		r.collect(<-r.outcomes)
	}
}

// IsRefusal reports whether an RDMA server has answered, and said no. Another stack must not be a way round that.
func IsRefusal(err error) bool {
	failure, ok := errors.AsType[*qpactor.Error](err)
	return ok && failure.Refused()
}
