//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"errors"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/fdqueue"
)

// subject is an async event and the object that it names, if any.
type subject struct {
	event  provider.AsyncEvent
	object *object
}

type asyncQueue struct {
	device *device
	events *fdqueue.Queue[subject]
}

func (d *device) NewAsyncQueue() (provider.AsyncQueue, error) {
	events, err := fdqueue.New[subject]()
	if err != nil {
		return nil, err
	}
	q := &asyncQueue{device: d, events: events}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.removed.Load() {
		return nil, errors.Join(d.errRemoved(), events.Close())
	}
	d.queues[q] = struct{}{}
	return q, nil
}

func (q *asyncQueue) FD() int { return q.events.FD() }

func (q *asyncQueue) Next() (provider.AsyncEvent, bool, error) {
	for {
		next, ok, err := q.events.Next()
		if next.object == nil || !next.object.closed.Load() {
			return next.event, ok, err
		}
	}
}

func (q *asyncQueue) Close() error {
	q.device.mu.Lock()
	delete(q.device.queues, q)
	q.device.mu.Unlock()
	return q.events.Close()
}

func (d *device) addSubject(at C.uintptr_t, o *object, names provider.AsyncEvent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.subjects[at] = subject{names, o}
}

func (d *device) dropSubject(at C.uintptr_t) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.subjects, at)
}

// broadcast needs d.mu.
func (d *device) broadcast(s subject) {
	for q := range d.queues {
		q.events.Push(s)
	}
}

// readAsyncEvents fans out and acknowledges what the device has raised. Only the watcher calls it.
func (d *device) readAsyncEvents() {
	d.mu.Lock()
	if d.retired || d.c.async_fd < 0 {
		d.mu.Unlock()
		return
	}
	d.users++
	d.mu.Unlock()
	defer d.release()

	const budget = 64 // then other devices get a turn
	var event C.struct_ibv_async_event
	for range budget {
		result, errno := C.rl_ibv_get_async_event(d.c, &event)
		if err := check(result, errno); err != nil {
			if errors.Is(err, syscall.EIO) {
				// The kernel has cut us off, and the descriptor will stay readable.
				d.watcher.drop(int(d.c.async_fd))
				d.remove()
			}
			return
		}
		d.dispatch(&event)
		C.rl_ibv_ack_async_event(&event)
	}
}

func (d *device) dispatch(event *C.struct_ibv_async_event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var s subject
	kind := provider.AsyncType(event.event_type)
	switch kind {
	case provider.AsyncCQError, provider.AsyncSRQError, provider.AsyncSRQLimitReached,
		provider.AsyncQPFatal, provider.AsyncQPRequestError, provider.AsyncQPAccessError,
		provider.AsyncCommEstablished, provider.AsyncSQDrained, provider.AsyncLastWQEReached,
		provider.AsyncPathMigrated, provider.AsyncPathMigrationError:
		if s = d.subjects[event.element]; s.object == nil {
			return
		}
	case provider.AsyncPortActive, provider.AsyncPortError, provider.AsyncLIDChange, provider.AsyncPKeyChange,
		provider.AsyncSMChange, provider.AsyncClientReregister, provider.AsyncGIDChange:
		s.event.Port = uint8(*(*C.int)(unsafe.Pointer(&event.element)))
	default:
	}
	s.event.Type = kind
	d.broadcast(s)
}
