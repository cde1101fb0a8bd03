// Package lane keeps slow calls off the reactor. A Lane runs them in order of arrival on a bounded
// number of goroutines, and has no goroutine while it is idle. Each loop has a Set of lanes.
package lane

import (
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
)

// Job is a slow call, together with the handing back of its result.
type Job interface {
	// Run makes the call, and may block.
	Run()
	// Finish hands the result back, and must not block. A job that is added to the lane meanwhile
	// waits for this same goroutine, which spares it the wake-up of a thread.
	Finish()
}

// Lane is a queue of slow calls. Each job stands for an object that its owner already counts, so
// the queue needs no cap of its own.
//
// Any goroutine may call any method. The width never changes, and mu guards the other fields.
type Lane struct {
	mu sync.Mutex
	// goroutineEnded is signalled whenever running falls.
	goroutineEnded sync.Cond
	// jobs holds what came from Start. continued holds what came from Continue, and goes first.
	jobs, continued fifo.Queue[Job]
	// running counts the lane's goroutines, and finishing counts those of them that are in a
	// Finish.
	running, finishing int
	// width is the most goroutines that the lane may have.
	width int
	// delayed counts the jobs that have ever found the lane full.
	delayed uint64
}

// New makes a lane that runs up to width jobs at once.
func New(width int) *Lane {
	l := &Lane{width: width}
	l.goroutineEnded.L = &l.mu
	return l
}

// Go queues a call that has no result to hand back. It never blocks.
func (l *Lane) Go(call func()) { l.Start(funcJob(call)) }

type funcJob func()

func (f funcJob) Run()  { f() }
func (funcJob) Finish() {}

// Start queues job. It never blocks.
func (l *Lane) Start(job Job) { l.add(&l.jobs, job) }

// Continue queues a job that carries on from an earlier one. The job goes ahead of new work, so
// that in a burst the first to come are done with before the last are begun. It never blocks.
func (l *Lane) Continue(job Job) { l.add(&l.continued, job) }

func (l *Lane) add(queue *fifo.Queue[Job], job Job) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.queuedLocked() < l.finishing:
		// A goroutine that is in a Finish is about to take the job.
		queue.Push(job)
	case l.running < l.width:
		l.running++
		go l.work(job)
	default:
		l.delayed++
		queue.Push(job)
	}
}

func (l *Lane) queuedLocked() int { return l.jobs.Len() + l.continued.Len() }

// work is the body of one of the lane's goroutines.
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

// next returns the job for a goroutine that has just left a Finish, or nil if that goroutine is to
// end.
func (l *Lane) next() Job {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.finishing--
	if l.continued.Len() > 0 {
		return l.continued.Pop()
	}
	if l.jobs.Len() > 0 {
		return l.jobs.Pop()
	}
	l.jobs.Trim()
	l.continued.Trim()
	l.running--
	l.goroutineEnded.Broadcast()
	return nil
}

// Load is a snapshot of how busy a lane is.
type Load struct {
	// Running counts the lane's goroutines, and Queued counts the jobs that wait for one.
	Running, Queued int
	// Delayed counts the jobs that have ever found the lane full.
	Delayed uint64
}

// Load returns how busy the lane is.
func (l *Lane) Load() Load {
	l.mu.Lock()
	defer l.mu.Unlock()
	return Load{
		Running: l.running,
		Queued:  max(l.queuedLocked()-l.finishing, 0),
		Delayed: l.delayed,
	}
}

// Wait returns once no job is queued or running.
func (l *Lane) Wait() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.running > 0 {
		l.goroutineEnded.Wait()
	}
}
