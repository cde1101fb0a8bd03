package verbs

import (
	"context"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/fdwait"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// AsyncQueue receives a device's asynchronous events. Every queue of a device
// gets every event, including those of objects that other code made.
type AsyncQueue struct {
	inner  provider.AsyncQueue
	device *Device
	waiter fdwait.Waiter
}

// NewAsyncQueue subscribes to the device's events. The queue gets those that occur after the call.
func (d *Device) NewAsyncQueue() (*AsyncQueue, error) {
	inner, err := d.raw().NewAsyncQueue()
	if err != nil {
		return nil, d.createFailed("async event queue", err)
	}
	return &AsyncQueue{inner: inner, device: d}, nil
}

// FD returns a descriptor that is readable while [AsyncQueue.Next] may have an
// event, or -1 after Close. Watch it, but do not read or close it.
func (q *AsyncQueue) FD() int { return q.waiter.FD(q.inner) }

// Next returns the next event, or false if there is none now. It never blocks.
// Events of objects that have been closed are left out.
func (q *AsyncQueue) Next() (AsyncEvent, bool, error) {
	for {
		raw, ok, err := q.inner.Next()
		if !ok || err != nil {
			return AsyncEvent{}, false, failed("get async event", err)
		}
		event := AsyncEvent{
			Type: AsyncType(raw.Type), Port: raw.Port,
			QP: q.device.qps.get(raw.QP), CQ: q.device.cqs.get(raw.CQ), SRQ: q.device.srqs.get(raw.SRQ),
		}
		namesObject := raw.QP != nil || raw.CQ != nil || raw.SRQ != nil
		objectIsOpen := event.QP != nil || event.CQ != nil || event.SRQ != nil
		if !namesObject || objectIsOpen {
			return event, true, nil
		}
	}
}

// Wait blocks until there is an event, and returns it. It fails when ctx ends or the queue is
// closed. It occupies no thread while it waits.
func (q *AsyncQueue) Wait(ctx context.Context) (AsyncEvent, error) {
	return fdwait.Next(ctx, &q.waiter, q.inner, q.Next)
}

// Close ends the subscription, and makes every Wait return.
func (q *AsyncQueue) Close() error {
	return failed("close async event queue", q.waiter.Close(q.inner))
}

// AsyncEvent is something that happened outside any work request. It names at
// most one object or port.
type AsyncEvent struct {
	Type AsyncType
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
	Port uint8
}

// String describes the event.
func (e AsyncEvent) String() string {
	switch {
	case e.QP != nil:
		return fmt.Sprintf("%s: %s", e.QP, e.Type)
	case e.Port != 0:
		return fmt.Sprintf("port %d: %s", e.Port, e.Type)
	default:
		return e.Type.String()
	}
}

// AsyncType is the kind of an [AsyncEvent]. Values not listed here can occur.
type AsyncType uint32

const (
	// AsyncCQError means that a CQ overran or failed, and is unusable.
	AsyncCQError AsyncType = iota
	// AsyncQPFatal means that a QP failed without a completion to report it.
	AsyncQPFatal
	// AsyncQPRequestError means that a QP failed on an invalid request from its peer.
	AsyncQPRequestError
	// AsyncQPAccessError means that a QP failed because its peer went beyond the bounds or the
	// rights of a key.
	AsyncQPAccessError
	// AsyncCommEstablished means that a QP in RTR received its first packet.
	AsyncCommEstablished
	// AsyncSQDrained means that a QP in SQD has finished its sends.
	AsyncSQDrained
	// AsyncPathMigrated means that a QP moved to its alternate path.
	AsyncPathMigrated
	// AsyncPathMigrationError means that a QP could not move to its alternate path.
	AsyncPathMigrationError
	// AsyncDeviceFatal means that the device failed or is being removed. Close all its objects.
	AsyncDeviceFatal
	// AsyncPortActive means that a link came up.
	AsyncPortActive
	// AsyncPortError means that a link went down.
	AsyncPortError
	// AsyncLIDChange means that a port's LID changed.
	AsyncLIDChange
	// AsyncPKeyChange means that a port's partition table changed.
	AsyncPKeyChange
	// AsyncSMChange means that a port has another subnet manager.
	AsyncSMChange
	// AsyncSRQError means that an SRQ failed, and is unusable.
	AsyncSRQError
	// AsyncSRQLimitReached means that an SRQ has fewer receives left than [SRQ.SetLimit] named.
	AsyncSRQLimitReached
	// AsyncLastWQEReached means that a failed QP will take no more receives from its SRQ.
	AsyncLastWQEReached
	// AsyncClientReregister means that the subnet manager wants groups joined again.
	AsyncClientReregister
	// AsyncGIDChange means that a port's GID table changed.
	AsyncGIDChange
	// AsyncWQFatal means that a work queue failed.
	AsyncWQFatal
)

// String names the event in words.
func (t AsyncType) String() string {
	return nameOf(t, "AsyncType", []string{
		"CQ overrun or error", "QP fatal error", "invalid request from the peer", "access violation by the peer",
		"communication established", "send queue drained", "path migrated", "path migration failed",
		"device failed or removed", "port active", "port down", "LID changed", "partition table changed",
		"subnet manager changed", "SRQ error", "SRQ limit reached", "last WQE reached",
		"client reregistration requested", "GID table changed", "work queue fatal error",
	})
}
