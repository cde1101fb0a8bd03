// Package actor runs user callbacks. The callbacks of one actor run one at a time, and an idle
// actor has no goroutine.
//
// A run is a series of one actor's callbacks on one goroutine. That goroutine is either the
// reactor, which is whoever holds the loop's turn (the right to poll and post for the loop), or a
// worker. A run on the reactor spares a message the wake-up of a thread and the move to another
// core, which cost more than the rest of its path. So the reactor runs each actor whose callbacks
// have been quick, and leaves the other actors to workers.
//
// To follow a message, start with run.go. The other files are:
//
//   - actor.go: the Actor, with its lock and its tasks.
//   - pass.go: the reactor's pass, at whose end the actors that it woke are run or handed on.
//   - admit.go and history.go: whether the reactor can afford to run an actor.
//   - turn.go and watchdog.go: how a callback uses the loop's turn, and how it loses it.
//   - scheduler.go and workers.go: the Scheduler, and the runs that are not the reactor's.
//   - timer.go and spawner.go: an actor's timers, and an actor whose callbacks are jobs.
package actor
