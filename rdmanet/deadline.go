package rdmanet

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// deadline is a context whose end can be moved, also while calls wait on it.
type deadline struct {
	// ctx changes under mu, and is read without it.
	ctx atomic.Pointer[context.Context]

	mu     sync.Mutex
	parent context.Context
	expire context.CancelCauseFunc
	due    time.Time
	timer  *time.Timer
}

func (d *deadline) init(parent context.Context) {
	d.parent = parent
	d.renew()
}

func (d *deadline) renew() {
	ctx, expire := context.WithCancelCause(d.parent)
	d.ctx.Store(&ctx)
	d.expire = expire
}

// current ends with the parent, or with os.ErrDeadlineExceeded as its cause.
func (d *deadline) current() context.Context { return *d.ctx.Load() }

func (d *deadline) set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.timer != nil {
		d.timer.Stop()
	}
	if d.parent.Err() != nil {
		return
	}
	d.due = time.Time{}
	now := time.Now()
	if !t.IsZero() && !t.After(now) {
		d.expire(os.ErrDeadlineExceeded)
		return
	}
	if d.current().Err() != nil {
		d.renew()
	}
	if t.IsZero() {
		return
	}
	// Counting from now keeps due on the monotonic clock, like the timer.
	left := t.Sub(now)
	d.due = now.Add(left)
	if d.timer == nil {
		d.timer = time.AfterFunc(left, d.fire)
	} else {
		d.timer.Reset(left)
	}
}

// fire can be a late run for a deadline that has since been moved.
func (d *deadline) fire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.due.IsZero() && !time.Now().Before(d.due) {
		d.expire(os.ErrDeadlineExceeded)
	}
}
