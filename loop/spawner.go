package loop

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/actor"
)

// Job is work that a [Spawner] starts.
type Job interface{ Run() }

// WaitingJob is a [Job] that waits for READs, WRITEs, atomics or flushes of its own loop. On the
// goroutine that polls, such a wait polls too, and lets another goroutine take over as soon as the
// loop has other work. So those waits need not make the job count as slow.
type WaitingJob interface {
	Job
	// Waited returns how long the job has spent in them. It is called after Run, on the same
	// goroutine, and must only read a value.
	Waited() time.Duration
}

// Spawner takes the place of the go statement in a callback that hands on work which is mostly
// quick, but may block. Make one for each kind of job.
//
// A new goroutine has to wait for a thread to wake, which takes longer than the whole path of a
// small message. So while a spawner's jobs have been quick, the goroutine that polls runs them
// itself, after the callback has returned. These jobs get goroutines of their own instead:
//
//   - the spawner's first few jobs;
//   - every job for a long while after one has been slow;
//   - every job on a loop with Config.Inline.
//
// A job that blocks unexpectedly delays the loop and the other jobs by up to 5 ms. It does not
// delay them at all if it calls [Loop.MayWait] first. Jobs do not count against Config.Workers, and
// a shutdown does not wait for them.
type Spawner struct{ spawner *actor.Spawner }

// NewSpawner returns a spawner for the loop's callbacks. It needs no closing.
func (l *Loop) NewSpawner() *Spawner {
	return &Spawner{spawner: actor.NewSpawner(l.reactor.Scheduler)}
}

// Go starts job, and returns at once. Any goroutine may call it, even after a shutdown.
//
// A panic in the job ends the program. The job may share its goroutine with other work, so it must
// undo any runtime.LockOSThread before it returns.
func (s *Spawner) Go(job Job) { s.spawner.Go(job) }
