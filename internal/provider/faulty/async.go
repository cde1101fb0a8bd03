package faulty

import "github.com/rdmaloop/rdmaloop/internal/provider"

// asyncQueue delivers a device's own asynchronous events together with injected ones.
type asyncQueue struct {
	object
	inner  provider.AsyncQueue
	events *mergedQueue[provider.AsyncEvent]
}

func (d *device) NewAsyncQueue() (provider.AsyncQueue, error) {
	if err := d.check(NewAsyncQueue); err != nil {
		return nil, err
	}
	inner, err := d.inner.NewAsyncQueue()
	if err != nil {
		return nil, err
	}
	events, err := newMergedQueue[provider.AsyncEvent](inner)
	if err != nil {
		return nil, err
	}
	q := &asyncQueue{inner: inner, events: events}
	q.init(d.provider, d, "async queue")
	store(d.provider, d.provider.async, q, struct{}{})
	if d.gone() {
		// The device was removed during this call, perhaps before the queue could be told.
		q.events.Push(provider.AsyncEvent{Type: provider.AsyncDeviceFatal})
	}
	return q, nil
}

func (q *asyncQueue) FD() int { return q.events.FD() }

func (q *asyncQueue) Next() (provider.AsyncEvent, bool, error) {
	if err := q.provider.fault(NextAsyncEvent); err != nil {
		return provider.AsyncEvent{}, false, err
	}
	if e, ok, err := q.events.Next(); ok || err != nil {
		return e, ok, err
	}
	for {
		e, ok, err := q.inner.Next()
		if !ok {
			return provider.AsyncEvent{}, false, err
		}
		if q.translate(&e) {
			return e, true, nil
		}
	}
}

// translate replaces the inner object that e names by its wrapper. It reports whether the event
// should be passed on.
func (q *asyncQueue) translate(e *provider.AsyncEvent) bool {
	p := q.provider
	switch {
	case q.device.gone():
		return false
	case e.QP != nil:
		named := lookup(p, p.qps, e.QP)
		if named == nil {
			return false
		}
		e.QP = named
		// The completions that led to this event must not come after it.
		named.endDelay()
		if e.Type == provider.AsyncLastWQEReached {
			return !p.config.WithholdFlushes && q.device.require(provider.CapLastWQEEvent) == nil
		}
		return true
	case e.CQ != nil:
		named := lookup(p, p.cqs, e.CQ)
		e.CQ = named
		return named != nil
	case e.SRQ != nil:
		named := lookup(p, p.srqs, e.SRQ)
		e.SRQ = named
		return named != nil
	}
	return true
}

func (q *asyncQueue) Close() error {
	return q.close(q.inner.Close, func() {
		remove(q.provider, q.provider.async, q)
		q.events.release()
	})
}
