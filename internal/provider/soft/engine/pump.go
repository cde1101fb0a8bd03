//go:build linux

package engine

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
	// EdgeTriggered has epoll report each change of a descriptor once.
	EdgeTriggered sys.Readiness = unix.EPOLLET

	// While an engine's owner is active, the pump checks on it at intervals that double from
	// minCheckInterval to maxCheckInterval.
	minCheckInterval = time.Millisecond
	maxCheckInterval = 16 * time.Millisecond
	// An owner is slow if its Drives are further apart than slowDrive on average.
	slowDrive = 20 * time.Microsecond
)

// Pump is the provider's one lasting goroutine. It serves the connection manager's sockets, and any
// engine whose owner has stopped calling [Engine.Drive]. Any goroutine may call its exported
// methods.
type Pump struct {
	epoll    *sys.Epoll
	done     chan struct{}
	stopping atomic.Bool

	// mu guards handlers, which is keyed by descriptor, and requested.
	mu       sync.Mutex
	handlers map[int]func()
	// requested lists the engines that other goroutines want scheduled.
	requested []*Engine

	// scheduled lists the engines that are to be checked again. The pump's goroutine owns it.
	scheduled []*Engine
}

func startPump() (*Pump, error) {
	epoll, err := sys.NewEpoll()
	if err != nil {
		return nil, err
	}
	p := &Pump{epoll: epoll, done: make(chan struct{}), handlers: map[int]func(){}}
	go p.run()
	return p, nil
}

func (p *Pump) stop() error {
	p.stopping.Store(true)
	err := p.interrupt()
	<-p.done
	return errors.Join(err, p.epoll.Close())
}

// interrupt ends the goroutine's wait, by a deadline in the past.
func (p *Pump) interrupt() error { return p.epoll.SetDeadline(time.Unix(1, 0)) }

// request has the pump's goroutine schedule e.
func (p *Pump) request(e *Engine) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.requested = append(p.requested, e)
	_ = p.interrupt() // It fails only once the pump has stopped, which an open engine prevents.
}

// scheduleRequested reports whether any engine had been requested.
func (p *Pump) scheduleRequested() bool {
	p.mu.Lock()
	requested := p.requested
	p.requested = nil
	p.mu.Unlock()
	for _, e := range requested {
		p.schedule(e)
	}
	return len(requested) > 0
}

// Watch has the pump's goroutine call handler while fd is ready. The handler may be called once
// more after Forget.
func (p *Pump) Watch(fd int, interest sys.Readiness, handler func()) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.epoll.Add(fd, interest, uint64(fd)); err != nil {
		return fmt.Errorf("watch socket: %w", err)
	}
	p.handlers[fd] = handler
	return nil
}

// SetInterest changes what fd is watched for.
func (p *Pump) SetInterest(fd int, interest sys.Readiness) {
	_ = p.epoll.Modify(fd, interest, uint64(fd)) // It cannot fail for a descriptor that is watched.
}

// Forget stops watching fd. It does nothing if fd is not watched.
func (p *Pump) Forget(fd int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.handlers[fd] != nil {
		delete(p.handlers, fd)
		_ = p.epoll.Remove(fd) // It cannot fail for a descriptor that is watched.
	}
}

func (p *Pump) run() {
	defer close(p.done)
	for {
		ready, err := p.epoll.Wait()
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
		p.dispatch(ready)
		// These tests come after each SetDeadline, which may have undone an interrupt.
		for again := true; again; again = p.scheduleRequested() {
			if err := p.epoll.SetDeadline(p.serveEngines()); err != nil || p.stopping.Load() {
				return
			}
		}
	}
}

// serveEngines checks the engines until none that the pump is serving has work. It returns the time
// of the next check, which is zero if none is planned.
func (p *Pump) serveEngines() time.Time {
	next, busy := p.checkEngines()
	for busy {
		p.dispatch(p.epoll.Poll())
		p.scheduleRequested()
		next, busy = p.checkEngines()
	}
	return next
}

func (p *Pump) dispatch(ready []sys.Ready) {
	for _, r := range ready {
		p.mu.Lock()
		handler := p.handlers[int(r.Token)]
		p.mu.Unlock()
		if handler != nil {
			handler()
		}
	}
}

// schedule has e checked at once, unless a check is planned already. It runs when something
// arrives for e.
func (p *Pump) schedule(e *Engine) {
	if !slices.Contains(p.scheduled, e) {
		e.nextCheck = time.Time{}
		p.scheduled = append(p.scheduled, e)
	}
}

// checkEngines checks the engines that are due. It returns the time of the next check, which is
// zero if none is planned, and whether an engine that the pump is serving may have more work now.
func (p *Pump) checkEngines() (next time.Time, busy bool) {
	now := time.Now()
	p.scheduled = slices.DeleteFunc(p.scheduled, func(e *Engine) bool {
		if e.nextCheck.After(now) {
			return false
		}
		again := p.check(e, now)
		return !again
	})
	for _, e := range p.scheduled {
		if !e.ownerActive {
			busy = true
		} else if next.IsZero() || e.nextCheck.Before(next) {
			next = e.nextCheck
		}
	}
	return next, busy
}

// check serves e's sockets, unless its owner has driven it since the last check. It reports whether
// e needs another check.
func (p *Pump) check(e *Engine, now time.Time) (again bool) {
	drives := e.drives.Load()
	active := drives != e.seenDrives
	if active && e.ownerActive {
		sinceCheck := e.checkInterval + now.Sub(e.nextCheck)
		e.pace.ownerIsSlow.Store(sinceCheck > time.Duration(drives-e.seenDrives)*slowDrive)
	}
	e.seenDrives = drives
	if active != e.ownerActive {
		p.setOwnerActive(e, active)
	}
	if !active {
		return e.ServeReady()
	}
	e.checkInterval = min(max(2*e.checkInterval, minCheckInterval), maxCheckInterval)
	e.nextCheck = now.Add(e.checkInterval)
	return true
}

// setOwnerActive keeps e's traffic from waking the pump while e's owner is active.
func (p *Pump) setOwnerActive(e *Engine, active bool) {
	e.ownerActive = active
	e.checkInterval = 0
	interest := EdgeTriggered
	if !active {
		interest |= sys.Readable
	}
	e.serving.Lock()
	defer e.serving.Unlock()
	if !e.closed {
		p.SetInterest(e.fd, interest)
	}
}
