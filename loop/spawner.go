package loop

import "github.com/rdmaloop/rdmaloop/internal/actor"

// Job is work that a [Spawner] starts.
type Job interface{ Run() }

// Spawner is the go statement for a callback that hands on work which is mostly quick, but may block. A new goroutine has
// to wait for a thread to wake, which takes longer than a small message's whole way. So while a spawner's jobs have been
// quick, the goroutine that polls runs them itself, after the callback has returned. Make one for each kind of job.
//
// The first few jobs get goroutines of their own. So do all on an Inline loop, and all for a long while after one has been slow.
// One that blocks unexpectedly delays the loop and the other jobs by up to 5 ms, and not at all if it calls [Loop.MayWait] first.
// Jobs take none of Config.Workers, and a shutdown does not wait for them.
type Spawner struct{ spawner *actor.Spawner }

// NewSpawner returns a spawner for the loop's callbacks. It needs no closing.
func (l *Loop) NewSpawner() *Spawner { return &Spawner{actor.NewSpawner(l.r.Scheduler)} }

// Go starts job, and returns at once. Any goroutine may call it, even after a shutdown. A panic in the job ends the program.
// The job may share its goroutine, so it must undo runtime.LockOSThread before it returns.
func (s *Spawner) Go(job Job) { s.spawner.Go(job) }
