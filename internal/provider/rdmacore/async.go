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

// asyncEntry is an async event, with the object that it names, if any.
type asyncEntry struct {
	event  provider.AsyncEvent
	object *object
}

// asyncQueue is one subscriber's copy of a device's events.
type asyncQueue struct {
	device *device
	events *fdqueue.Queue[asyncEntry]
}

func (d *device) NewAsyncQueue() (provider.AsyncQueue, error) {
	events, err := fdqueue.New[asyncEntry]()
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

// Next skips the events of objects that have been closed since.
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

// addEventSource lets async events name the object at a C address. template is the event, without
// its type, that subscribers will get.
func (d *device) addEventSource(at C.uintptr_t, o *object, template provider.AsyncEvent) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.eventSources[at] = asyncEntry{event: template, object: o}
}

func (d *device) removeEventSource(at C.uintptr_t) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.eventSources, at)
}

// broadcast gives an event to every subscriber. The caller holds d.mu.
func (d *device) broadcast(entry asyncEntry) {
	for q := range d.queues {
		q.events.Push(entry)
	}
}

// readAsyncEvents fetches the device's events, hands them to the subscribers and acknowledges them.
// Only the thread in watcher.go calls it.
func (d *device) readAsyncEvents() {
	d.mu.Lock()
	if d.retired || d.raw.async_fd < 0 {
		d.mu.Unlock()
		return
	}
	// This does the work of hold, which would refuse a device whose removal has begun. Such a
	// device's events must still be read.
	d.users++
	d.mu.Unlock()
	defer d.release()

	const budget = 64 // After this many events, the watcher goes on to the other devices.
	var event C.struct_ibv_async_event
	for range budget {
		result, errno := C.rl_ibv_get_async_event(d.raw, &event)
		if err := checkErrno(result, errno); err != nil {
			if errors.Is(err, syscall.EIO) {
				// The kernel has cut this process off from the device. The descriptor will stay
				// readable, so it must not be watched any longer.
				d.watcher.drop(int(d.raw.async_fd))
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
	var entry asyncEntry
	kind := provider.AsyncType(event.event_type)
	switch kind {
	case provider.AsyncCQError, provider.AsyncSRQError, provider.AsyncSRQLimitReached,
		provider.AsyncQPFatal, provider.AsyncQPRequestError, provider.AsyncQPAccessError,
		provider.AsyncCommEstablished, provider.AsyncSQDrained, provider.AsyncLastWQEReached,
		provider.AsyncPathMigrated, provider.AsyncPathMigrationError:
		entry = d.eventSources[event.element]
		if entry.object == nil {
			return
		}
	case provider.AsyncPortActive, provider.AsyncPortError, provider.AsyncLIDChange, provider.AsyncPKeyChange,
		provider.AsyncSMChange, provider.AsyncClientReregister, provider.AsyncGIDChange:
		// element is a union, which in these events holds a port number.
		entry.event.Port = uint8(*(*C.int)(unsafe.Pointer(&event.element)))
	default:
	}
	entry.event.Type = kind
	d.broadcast(entry)
}
