// Package lane runs slow calls in order of arrival on a bounded number of
// goroutines, and on none while it is idle.
package lane

import (
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
)

// Lane is a queue of slow calls. Each job stands for an object that its owner
// already counts, so the queue needs no cap of its own.
type Lane struct {
	mu      sync.Mutex
	idle    sync.Cond
	jobs    fifo.Queue[func()]
	running int
	width   int
	delayed uint64
}

// New makes a lane that runs up to width jobs at once.
func New(width int) *Lane {
	l := &Lane{width: width}
	l.idle.L = &l.mu
	return l
}

// Go queues job. It never blocks.
func (l *Lane) Go(job func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.running < l.width {
		l.running++
		go l.work(job)
		return
	}
	l.delayed++
	l.jobs.Push(job)
}

// Load is a lane's present state.
type Load struct {
	Running, Queued int
	// Delayed counts the jobs that have ever found the lane full.
	Delayed uint64
}

// Load returns the lane's present state.
func (l *Lane) Load() Load {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Load{l.running, l.jobs.Len(), l.delayed}
}

// Wait returns once no job is queued or running.
func (l *Lane) Wait() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.running > 0 {
		l.idle.Wait()
	}
}

func (l *Lane) work(first func()) {
	first()
	l.mu.Lock()
	for l.jobs.Len() > 0 {
		job := l.jobs.Pop()
		l.mu.Unlock()
		job()
		l.mu.Lock()
	}
	l.jobs.Trim()
	l.running--
	l.idle.Broadcast()
	l.mu.Unlock()
}
