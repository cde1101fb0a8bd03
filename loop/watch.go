package loop

import (
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// Readiness is a set of conditions of a descriptor.
type Readiness uint32

const (
	// Readable means that a read will not block.
	Readable = Readiness(sys.Readable)
	// Writable means that a write will not block.
	Writable = Readiness(sys.Writable)
	// Failed means that an error is pending. It is reported without being asked for.
	Failed = Readiness(sys.Failed)
	// HungUp means that the other end has closed. It is reported without being asked for.
	HungUp = Readiness(sys.HungUp)
)

// Watcher is a descriptor of yours in a loop's epoll set.
type Watcher struct {
	// Each watcher has an actor of its own, so that its calls wait for no other callback.
	tasks  *taskActor
	source queues.Source
	// want includes OneShot, so after each event epoll reports no more until ready has returned.
	want  sys.Readiness
	ready func(Readiness)
}

// Watch calls ready, as a callback of the loop, whenever fd is in one of the wanted conditions. The
// calls never overlap, and go on for as long as the condition lasts. A shutdown ends the watch. So
// does a panic in ready, which is counted and logged like a panic under [Loop.Do].
//
// The descriptor stays yours. Close the Watcher before you close the descriptor.
func (l *Loop) Watch(fd int, want Readiness, ready func(Readiness)) (*Watcher, error) {
	want &= Readable | Writable
	if want == 0 || ready == nil {
		return nil, fmt.Errorf("watch descriptor %d: give Readable or Writable, and a func to call", fd)
	}
	w := &Watcher{
		tasks: newTaskActor(l.reactor),
		want:  sys.Readiness(want) | sys.OneShot,
		ready: ready,
	}
	if err := w.start(fd); err != nil {
		w.tasks.Shutdown()
		return nil, fmt.Errorf("watch descriptor %d: %w", fd, err)
	}
	return w, nil
}

// start adds fd to the epoll set. It holds the actor's lock, so that neither an event nor a
// shutdown can come before source is set.
func (w *Watcher) start(fd int) error {
	w.tasks.actor.Lock()
	defer w.tasks.actor.Unlock()
	if w.tasks.actor.Sealed() {
		return ErrClosed
	}
	source, err := w.tasks.reactor.Watch(fd, w.want, w.queueCall)
	if err != nil {
		return err
	}
	w.source = source
	w.tasks.onSeal = source.Remove
	return nil
}

// queueCall turns an event into a task. It runs on the goroutine that polls.
func (w *Watcher) queueCall(events sys.Readiness) {
	w.tasks.actor.Lock()
	defer w.tasks.actor.Unlock()
	w.tasks.actor.Post(func() { w.call(Readiness(events)) })
}

// call runs the user's func, and asks for the next event. The watch ends if the func panics, or if
// epoll refuses the request.
func (w *Watcher) call(events Readiness) {
	w.tasks.actor.Lock()
	closed := w.tasks.actor.Sealed()
	w.tasks.actor.Unlock()
	if closed {
		return
	}
	rearmed := false
	defer func() {
		if !rearmed {
			w.tasks.Shutdown()
		}
	}()
	w.ready(events)
	err := w.source.Want(w.want)
	rearmed = err == nil
}

// Close ends the watch. It does not wait for a call that has begun, so the ready func may call it.
// It always returns nil.
func (w *Watcher) Close() error {
	w.tasks.Shutdown()
	return nil
}
