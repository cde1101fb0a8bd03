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
	l.jobs.Push(job)
	if l.running < l.width {
		l.running++
		go l.work()
	}
}

// Wait returns once no job is queued or running.
func (l *Lane) Wait() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.running > 0 {
		l.idle.Wait()
	}
}

func (l *Lane) work() {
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
