// Package reactor is the engine behind package loop. It polls the loop's queues, waits on one epoll
// set when they are idle, and routes what it finds.
//
// "The reactor" is whichever goroutine holds the loop's turn, which is the right to do the loop's
// work. That is one goroutine at a time, though not always the same one. A method that is marked
// "reactor only" touches state that has no other lock, and other goroutines reach it through Post.
//
// In this package "the worker" is the one goroutine that runs the loop and sleeps for it. It is not
// one of the workers that package actor starts for slow callbacks. A P is one of the Go runtime's
// GOMAXPROCS processors.
//
// # The path of one message
//
// Start with worker.go, whose loop calls pass (pass.go) again and again. A pass has package queues
// poll a CQ and route each completion to its link's owner. The owner runs the user's callback on
// the spot, if package actor admits it. The callback's reply goes into the device's batch, which is
// posted at once if the message came alone (push.go), and otherwise by the next pass.
//
// # The other files
//
//   - turn.go: who holds the turn, and how it changes hands.
//   - dirty.go and post.go: how other goroutines hand work to the reactor.
//   - wait.go: a goroutine that polls for its own answer.
//   - idle.go, sleep.go and standby.go: whether the worker spins or sleeps, and how it sleeps.
//   - sources.go, cm.go and linger.go: the descriptors of the epoll set, and CM events.
//   - sweep.go: coarse timeouts.
//   - shutdown.go: the end of a loop.
//   - stats.go and panic.go: counters, and the report of a callback's panic.
package reactor
