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
	tasks  *tasks
	source queues.Source
	want   sys.Readiness
	ready  func(Readiness)
}

// Watch calls ready, as a callback of the loop, whenever fd is in one of the
// wanted conditions. Calls never overlap, and go on while the condition lasts. A
// panic in one is reported as for [Loop.Do] and ends the watch, as does a shutdown.
//
// The descriptor stays yours: close the Watcher before you close it.
func (l *Loop) Watch(fd int, want Readiness, ready func(Readiness)) (*Watcher, error) {
	if want&(Readable|Writable) == 0 || ready == nil {
		return nil, fmt.Errorf("watch descriptor %d: give Readable or Writable, and a func to call", fd)
	}
	w := &Watcher{tasks: newTasks(l.r), want: sys.Readiness(want&(Readable|Writable)) | sys.OneShot, ready: ready}
	if err := w.start(fd); err != nil {
		w.tasks.Shutdown()
		return nil, fmt.Errorf("watch descriptor %d: %w", fd, err)
	}
	return w, nil
}

func (w *Watcher) start(fd int) (err error) {
	box := &w.tasks.box
	box.Lock()
	defer box.Unlock()
	if box.Sealed() {
		return ErrClosed
	}
	w.source, err = w.tasks.r.Watch(fd, w.want, func(events sys.Readiness) {
		box.Lock()
		defer box.Unlock()
		box.Post(func() { w.call(Readiness(events)) })
	})
	if err == nil {
		w.tasks.sealed = w.source.Remove
	}
	return err
}

func (w *Watcher) call(events Readiness) {
	w.tasks.box.Lock()
	closed := w.tasks.box.Sealed()
	w.tasks.box.Unlock()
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
	rearmed = w.source.Want(w.want) == nil
}

// Close ends the watch. It does not wait for a call that has begun, and may be called from one.
func (w *Watcher) Close() error {
	w.tasks.Shutdown()
	return nil
}
