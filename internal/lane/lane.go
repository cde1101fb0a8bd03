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
	mu            sync.Mutex
	idle          sync.Cond
	jobs, sequels fifo.Queue[Job]
	// running counts the goroutines, and finishing those of them that are in a Finish.
	running, finishing int
	width              int
	delayed            uint64
}

// New makes a lane that runs up to width jobs at once.
func New(width int) *Lane {
	l := &Lane{width: width}
	l.idle.L = &l.mu
	return l
}

// Job is a slow call and its sequel.
type Job interface {
	// Run may block.
	Run()
	// Finish must not. A job that is started meanwhile waits for this goroutine, which spares it a thread's wake-up.
	Finish()
}

type plainJob func()

func (j plainJob) Run()  { j() }
func (plainJob) Finish() {}

// Go is Start for a call that has no sequel.
func (l *Lane) Go(call func()) { l.Start(plainJob(call)) }

// Start queues job. It never blocks.
func (l *Lane) Start(job Job) { l.add(&l.jobs, job) }

// Continue is Start for a job that carries on from an earlier one. It goes ahead of new work,
// so that in a burst the first to come are done with before the last are begun.
func (l *Lane) Continue(job Job) { l.add(&l.sequels, job) }

func (l *Lane) queued() int { return l.jobs.Len() + l.sequels.Len() }

func (l *Lane) add(queue *fifo.Queue[Job], job Job) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.queued() < l.finishing:
		queue.Push(job)
	case l.running < l.width:
		l.running++
		go l.work(job)
	default:
		l.delayed++
		queue.Push(job)
	}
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
	return Load{l.running, max(l.queued()-l.finishing, 0), l.delayed}
}

// Wait returns once no job is queued or running.
func (l *Lane) Wait() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.running > 0 {
		l.idle.Wait()
	}
}

// growStack gives a new goroutine at once the stack that a slow call needs. The runtime would otherwise double it
// several times from deep inside the call, and to move all those frames would take a third of a handshake's instructions.
//
//go:noinline
func growStack(touch bool) byte {
	if !touch {
		return 0
	}
	// The frame is reserved on entry, though this is never reached.
	var room [8 << 10]byte
	return last(room[:])
}

//go:noinline
func last(b []byte) byte { return b[len(b)-1] }

func (l *Lane) work(job Job) {
	growStack(false)
	for job != nil {
		job.Run()
		l.mu.Lock()
		l.finishing++
		l.mu.Unlock()
		job.Finish()
		job = l.next()
	}
}

// next follows a job's Finish. It returns nil once the calling goroutine is to end.
func (l *Lane) next() Job {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.finishing--
	if l.sequels.Len() > 0 {
		return l.sequels.Pop()
	}
	if l.jobs.Len() > 0 {
		return l.jobs.Pop()
	}
	l.jobs.Trim()
	l.sequels.Trim()
	l.running--
	l.idle.Broadcast()
	return nil
}
