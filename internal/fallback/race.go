package fallback

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Candidate is one way to dial a server: one of its addresses, on one stack.
type Candidate[Conn any] struct {
	// Server is the same in all candidates that lead to the same server. If that server refuses one
	// such candidate, the race gives up the others.
	Server string
	// Delay is the time from the start of the previous candidate's dial to the start of this
	// candidate's dial. The wait is cut short if any dial fails. The first candidate starts at
	// once, so its Delay is ignored.
	Delay time.Duration
	// Dial runs on a goroutine of its own, and must return soon after ctx ends.
	Dial func(ctx context.Context) (Conn, error)
}

// Outcome is how one dial of a race has ended.
type Outcome[Conn any] struct {
	// Index is the position of the candidate in the arguments of Start.
	Index int
	Conn  Conn
	Err   error
}

// Race starts dials one after another until one of them opens, in the manner of Happy Eyeballs.
// Only one goroutine may use it, and that goroutine must call End.
type Race[Conn any] struct {
	ctx        context.Context
	candidates []Candidate[Conn]
	discard    func(Conn)
	// waiting has the indexes of the candidates that have not started, and nextDue fires when the
	// first of those candidates is due.
	waiting []int
	nextDue <-chan time.Time
	// running has the cancel func of each dial that is under way and still wanted, by index.
	running map[int]context.CancelFunc
	// unfinished counts all the dials whose outcome has not been received, wanted or not.
	unfinished int
	outcomes   chan Outcome[Conn]
}

// Start begins a race by dialling the first candidate. discard gets each connection that opens when
// it is no longer wanted.
func Start[Conn any](ctx context.Context, discard func(Conn), candidates ...Candidate[Conn]) *Race[Conn] {
	r := &Race[Conn]{
		ctx:        ctx,
		candidates: candidates,
		discard:    discard,
		running:    map[int]context.CancelFunc{},
		outcomes:   make(chan Outcome[Conn], len(candidates)),
	}
	for index := range candidates {
		r.waiting = append(r.waiting, index)
	}
	r.startNext()
	return r
}

// Next waits for a dial to end, and starts further dials as they fall due. Once a dial has opened
// no more are started, but those under way go on. Next reports false when no dial is left.
func (r *Race[Conn]) Next() (Outcome[Conn], bool) {
	var never chan struct{}
	return r.NextUnless(never)
}

// NextUnless waits for the next outcome as [Race.Next] does, but reports false as soon as stop is
// closed.
func (r *Race[Conn]) NextUnless(stop <-chan struct{}) (Outcome[Conn], bool) {
	for len(r.running) > 0 {
		select {
		case <-stop:
			return Outcome[Conn]{}, false
		case <-r.nextDue:
			r.startNext()
		case outcome := <-r.outcomes:
			if wanted := r.collect(outcome); wanted {
				r.pruneAfter(outcome)
				r.startNext()
				return outcome, true
			}
		}
	}
	return Outcome[Conn]{}, false
}

// End cancels the dials that are under way, and waits for them. It may be called more than once.
func (r *Race[Conn]) End() {
	r.giveUp(func(int) bool { return true })
	for r.unfinished > 0 {
		r.collect(<-r.outcomes)
	}
}

func (r *Race[Conn]) startNext() {
	r.nextDue = nil
	if len(r.waiting) == 0 {
		return
	}
	index := r.waiting[0]
	r.waiting = r.waiting[1:]
	if len(r.waiting) > 0 {
		r.nextDue = time.After(r.candidates[r.waiting[0]].Delay)
	}
	ctx, cancel := context.WithCancel(r.ctx)
	r.running[index] = cancel
	r.unfinished++
	go func() {
		defer cancel()
		conn, err := r.candidates[index].Dial(ctx)
		r.outcomes <- Outcome[Conn]{Index: index, Conn: conn, Err: err}
	}()
}

// collect records that a dial has ended, and reports whether its outcome is still wanted. It
// discards a connection that is no longer wanted.
func (r *Race[Conn]) collect(outcome Outcome[Conn]) (wanted bool) {
	r.unfinished--
	_, wanted = r.running[outcome.Index]
	delete(r.running, outcome.Index)
	if !wanted && outcome.Err == nil {
		r.discard(outcome.Conn)
	}
	return wanted
}

// pruneAfter removes the candidates that an outcome has made pointless.
func (r *Race[Conn]) pruneAfter(outcome Outcome[Conn]) {
	switch {
	case outcome.Err == nil || r.ctx.Err() != nil:
		r.waiting = nil
	case IsRefusal(outcome.Err):
		refuser := r.candidates[outcome.Index].Server
		r.giveUp(func(index int) bool { return r.candidates[index].Server == refuser })
	}
}

// giveUp removes the unwanted candidates, and cancels any whose dial is under way.
func (r *Race[Conn]) giveUp(unwanted func(index int) bool) {
	r.waiting = slices.DeleteFunc(r.waiting, unwanted)
	for index, cancel := range r.running {
		if unwanted(index) {
			cancel()
			delete(r.running, index)
		}
	}
}

// IsRefusal reports whether err says that an RDMA server has answered and refused the client. A
// client must not use another stack to get round such a refusal.
func IsRefusal(err error) bool {
	failure, ok := errors.AsType[*qpactor.Error](err)
	return ok && failure.Refused()
}
