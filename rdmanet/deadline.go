package rdmanet

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// deadline is a read or write deadline. Calls wait on its context, which ends when the deadline
// passes. The deadline can be moved while they wait. An ended context cannot be revived, so moving
// a deadline that has passed makes a new one.
type deadline struct {
	// ctx changes under mu, and is read without it.
	ctx atomic.Pointer[context.Context]

	mu     sync.Mutex
	parent context.Context
	expire context.CancelCauseFunc
	// due is when the timer should expire the context. It is zero if the timer should not.
	due   time.Time
	timer *time.Timer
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

// current returns the context to wait on. It ends with the parent, or when the deadline passes, in
// which case its cause is os.ErrDeadlineExceeded.
func (d *deadline) current() context.Context { return *d.ctx.Load() }

// set moves the deadline to t, or removes it if t is zero. Once the parent has ended, set only
// stops the timer.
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
	// t may have no monotonic reading. Counting from now puts due on the same clock as the timer.
	left := t.Sub(now)
	d.due = now.Add(left)
	if d.timer == nil {
		d.timer = time.AfterFunc(left, d.fire)
	} else {
		d.timer.Reset(left)
	}
}

// fire is the timer's func. It checks due, because it can run late for a deadline that has since
// been moved.
func (d *deadline) fire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.due.IsZero() && !time.Now().Before(d.due) {
		d.expire(os.ErrDeadlineExceeded)
	}
}
