package reactor

import (
	"context"
	"runtime"
	"runtime/debug"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/goroutine"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func newReactor(t *testing.T, workers int) *Reactor {
	return newReactorOn(t, testenv.Provider(t), workers)
}

func newReactorOn(t *testing.T, stack *verbs.Provider, workers int) *Reactor {
	before := goleak.IgnoreCurrent()
	r, err := New(Options{Provider: stack, Log: zap.NewNop(), Workers: workers, MemoryLimit: 1})
	require.NoError(t, err)
	t.Cleanup(func() {
		r.BeginShutdown(context.Background())
		testenv.Receive(t, r.Done())
		assert.NoError(t, r.Err())
		goleak.VerifyNone(t, before)
	})
	return r
}

// turns waits until the reactor has run a posted func.
func turns(t *testing.T, r *Reactor) {
	t.Helper()
	ran := make(chan struct{})
	require.True(t, r.Post(func() { close(ran) }))
	testenv.Receive(t, ran, "a turn of the reactor")
}

type flusher func()

func (f flusher) Flush() { f() }

func TestPostedWorkRunsInOrderAndNoWakeUpIsLost(t *testing.T) {
	r := newReactor(t, 2)
	var posters sync.WaitGroup
	// Only the holder of the turn touches these, which the race detector checks.
	flushes, next := 0, make([]int, 4)
	for poster := range next {
		posters.Go(func() {
			flushed := make(chan struct{}, 1)
			dirty := &Dirty{Flusher: flusher(func() { flushes++; flushed <- struct{}{} })}
			for i := range testenv.Scale(2000, 100) {
				if i%3 == 0 {
					r.Post(func() {
						assert.Equal(t, next[poster], i)
						next[poster], flushes = i+3, flushes+1
					})
				}
				r.MarkForPush(dirty)
				r.Push()
				<-flushed
			}
		})
	}
	done := make(chan struct{})
	go func() { posters.Wait(); close(done) }()
	testenv.Receive(t, done, "every flush")
}

func TestWhoeverFindsTheReactorAsleepFlushesByItselfUnlessItStreams(t *testing.T) {
	r, flushedOn := newReactor(t, 1), make(chan goroutine.ID, 1)
	dirty := &Dirty{Flusher: flusher(func() { flushedOn <- goroutine.Current() })}
	turns(t, r)
	testenv.Eventually(t, r.turn.isFree)
	var bySelf []bool
	for range maxSenderPosts + 1 {
		r.MarkForPush(dirty)
		r.Push()
		bySelf = append(bySelf, testenv.Receive(t, flushedOn) == goroutine.Current())
	}
	assert.Equal(t, []bool{true, true, false}, bySelf)
}

// caller is an actor that only runs tasks.
type caller struct {
	actor.Actor
	crashes chan any
}

func (c *caller) Deliver() bool               { return false }
func (c *caller) Crashed(value any, _ []byte) { c.crashes <- value }
func (c *caller) String() string              { return "caller" }

func newCaller(r *Reactor) *caller {
	c := &caller{crashes: make(chan any, 1)}
	c.Init(r.Scheduler, c, false)
	return c
}

// wakeInPass gives the actor a task as an arrival would. Reactor only.
func (c *caller) wakeInPass(task func()) {
	c.Lock()
	defer c.Unlock()
	c.WakeInPass()
	c.Post(task)
}

// hasTurn is for one of the actor's callbacks.
func (c *caller) hasTurn() bool {
	c.Lock()
	defer c.Unlock()
	return c.HasTurn()
}

// passTrial runs the empty callbacks that a new actor needs before the reactor will run it.
func (c *caller) passTrial(t *testing.T) {
	c.Lock()
	for range actor.RunBudget {
		c.Post(func() {})
	}
	c.Unlock()
	testenv.Eventually(t, func() bool {
		c.Lock()
		defer c.Unlock()
		return c.Idle()
	})
}

// onTheLoop has the loop's worker call f as a callback of a new actor, with the turn.
func onTheLoop(t *testing.T, r *Reactor, f func(*caller)) (c *caller) {
	testenv.Eventually(t, func() bool {
		// On a busy host any callback can overrun, which keeps its actor off the loop for hundreds more. So each try has its own.
		c = newCaller(r)
		c.passTrial(t)
		hadTurn := make(chan bool, 1)
		r.Post(func() {
			c.wakeInPass(func() {
				here := c.hasTurn()
				hadTurn <- here
				if here {
					f(c)
				}
			})
		})
		return testenv.Receive(t, hadTurn)
	})
	return c
}

func TestTheReactorsOwnCallbackRunsOnAWorkerOfThePool(t *testing.T) {
	r, stack := newReactor(t, 1), make(chan string, 1)
	onTheLoop(t, r, func(*caller) {
		assert.NoError(t, r.MayWait())
		stack <- string(debug.Stack())
	})
	assert.Contains(t, testenv.Receive(t, stack), "panjf2000/ants")
}

func TestTheLoopGoesOnWhateverTheReactorsOwnCallbackDoes(t *testing.T) {
	t.Run("blocks", func(t *testing.T) {
		r, release := newReactor(t, 8), make(chan struct{})
		defer close(release)
		for i := range 3 {
			onTheLoop(t, r, func(*caller) { <-release })
			turns(t, r)
			testenv.Eventually(t, func() bool { _, workers := r.Scheduler.Load(); return workers == i+1 })
		}
	})
	for name, announce := range map[string]func(*Reactor){
		"says that it will wait": func(r *Reactor) { assert.NoError(t, r.MayWait()) },
		"polls for an answer":    func(r *Reactor) { r.Await(nil, func() bool { return true }) },
	} {
		t.Run(name, func(t *testing.T) {
			r, left := newReactor(t, 1), make(chan bool, 1)
			onTheLoop(t, r, func(c *caller) {
				announce(r)
				left <- c.hasTurn()
			})
			assert.False(t, testenv.Receive(t, left), "the loop must pass on at once")
			turns(t, r)
		})
	}
	for want, crash := range map[any]func(){"boom": func() { panic("boom") }, nil: runtime.Goexit} {
		t.Run("crashes", func(t *testing.T) {
			r := newReactor(t, 1)
			assert.Equal(t, want, testenv.Receive(t, onTheLoop(t, r, func(*caller) { crash() }).crashes))
			turns(t, r)
			onTheLoop(t, r, func(*caller) {})
		})
	}
}

func TestActorsBehindABlockedOneInTheSamePassAreServed(t *testing.T) {
	r, release, served := newReactor(t, 8), make(chan struct{}), make(chan int, 3)
	defer close(release)
	var callers []*caller
	for range cap(served) {
		callers = append(callers, onTheLoop(t, r, func(*caller) {}))
	}
	r.Post(func() {
		for i, c := range callers {
			c.wakeInPass(func() { served <- i; <-release })
		}
	})
	assert.ElementsMatch(t, []int{0, 1, 2}, []int{testenv.Receive(t, served), testenv.Receive(t, served), testenv.Receive(t, served)})
}

func TestAPostAfterTheEndIsRefused(t *testing.T) {
	r := newReactor(t, 0)
	r.BeginShutdown(context.Background())
	testenv.Receive(t, r.Done())
	assert.False(t, r.Post(func() {}))
	assert.ErrorIs(t, r.Join(nil), ErrClosed)
}

// stubborn is a Member that ends only when it is aborted.
type stubborn struct{ reactor *Reactor }

func (*stubborn) Shutdown()     {}
func (m *stubborn) Abort(error) { m.reactor.Leave(m) }

func TestCancellingTheContextOfAnyBeginShutdownAbortsWhatIsLeft(t *testing.T) {
	r, err := New(Options{Provider: testenv.Provider(t), Log: zap.NewNop(), Workers: 1, MemoryLimit: 1})
	require.NoError(t, err)
	require.NoError(t, r.Join(&stubborn{reactor: r}))
	r.BeginShutdown(context.Background())
	ctx, cancel := context.WithCancel(t.Context())
	r.BeginShutdown(ctx)
	turns(t, r)
	cancel()
	testenv.Receive(t, r.Done())
	assert.ErrorIs(t, r.Err(), context.Canceled)
}
