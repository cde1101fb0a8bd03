package rdmanet

import (
	"context"
	"os"
	"sync"
	"time"
)

// deadline is a context whose end can be moved, also while calls wait on it.
type deadline struct {
	mu     sync.Mutex
	parent context.Context
	ctx    context.Context
	expire context.CancelCauseFunc
	due    time.Time
	timer  *time.Timer
}

func (d *deadline) init(parent context.Context) {
	d.parent = parent
	d.ctx, d.expire = context.WithCancelCause(parent)
}

// current ends with the parent, or with os.ErrDeadlineExceeded as its cause.
func (d *deadline) current() context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.ctx
}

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
	if d.ctx.Err() != nil {
		d.ctx, d.expire = context.WithCancelCause(d.parent)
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
