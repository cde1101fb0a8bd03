//go:build linux

package soft

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	edgeTriggered sys.Readiness = unix.EPOLLET

	// The pump looks in on a busy owner at these intervals, more rarely the longer it stays busy.
	firstLook = time.Millisecond
	lastLook  = 16 * time.Millisecond
)

// pump is the provider's one lasting goroutine. It runs the connection
// manager's sockets, and the engines that their owners have left alone.
type pump struct {
	epoll    *sys.Epoll
	done     chan struct{}
	stopping atomic.Bool

	mu       sync.Mutex
	handlers map[int]func()

	// lingerers need no goroutine, but the provider leaves nothing running once its last channel has closed.
	lingerers lingerers

	// pending are the engines to look at again. The goroutine owns it.
	pending []*engine
}

func newPump() (*pump, error) {
	epoll, err := sys.NewEpoll()
	if err != nil {
		return nil, err
	}
	p := &pump{epoll: epoll, done: make(chan struct{}), handlers: map[int]func(){}}
	go p.run()
	return p, nil
}

func (p *pump) close() error {
	p.lingerers.endAll()
	p.stopping.Store(true)
	err := p.epoll.SetDeadline(time.Unix(1, 0))
	<-p.done
	return errors.Join(err, p.epoll.Close())
}

// watch has handler called while fd is ready, and perhaps once more after forget.
func (p *pump) watch(fd int, want sys.Readiness, handler func()) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.epoll.Add(fd, want, uint64(fd)); err != nil {
		return fmt.Errorf("watch socket: %w", err)
	}
	p.handlers[fd] = handler
	return nil
}

// rewatch cannot fail for a descriptor that is watched.
func (p *pump) rewatch(fd int, want sys.Readiness) { _ = p.epoll.Modify(fd, want, uint64(fd)) }

func (p *pump) forget(fd int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.handlers[fd] != nil {
		delete(p.handlers, fd)
		_ = p.epoll.Remove(fd) // It is in the set.
	}
}

func (p *pump) run() {
	defer close(p.done)
	for {
		ready, err := p.epoll.Wait()
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
		p.dispatch(ready)
		next, busy := p.review()
		for busy {
			p.dispatch(p.epoll.Poll())
			next, busy = p.review()
		}
		if p.epoll.SetDeadline(next) != nil || p.stopping.Load() {
			return
		}
	}
}

func (p *pump) dispatch(ready []sys.Ready) {
	for _, r := range ready {
		p.mu.Lock()
		handler := p.handlers[int(r.Token)]
		p.mu.Unlock()
		if handler != nil {
			handler()
		}
	}
}

// notice hears that something arrived for e. Engines are watched by edge,
// because an event that the owner never fetches keeps one readable.
func (p *pump) notice(e *engine) {
	if !slices.Contains(p.pending, e) {
		e.due = time.Time{}
		p.pending = append(p.pending, e)
	}
}

// review looks at the engines that are due. It returns when the next one is, or that one has more work now.
func (p *pump) review() (next time.Time, busy bool) {
	now := time.Now()
	p.pending = slices.DeleteFunc(p.pending, func(e *engine) bool {
		if !e.due.After(now) && !p.attend(e, now) {
			return true
		}
		if !e.muted {
			busy = true
		} else if next.IsZero() || e.due.Before(next) {
			next = e.due
		}
		return false
	})
	return next, busy
}

// attend drives e unless its owner has since the last look, and reports whether to look again.
func (p *pump) attend(e *engine, now time.Time) bool {
	turns := e.turns.Load()
	owned := turns != e.seenTurns
	e.seenTurns = turns
	if owned != e.muted {
		e.muted, e.interval = owned, 0
		want := edgeTriggered
		if !owned {
			want |= sys.Readable
		}
		e.driving.Lock()
		if !e.closed {
			p.rewatch(e.fd, want)
		}
		e.driving.Unlock()
	}
	if !owned {
		return e.turn()
	}
	e.interval = min(max(2*e.interval, firstLook), lastLook)
	e.due = now.Add(e.interval)
	return true
}
