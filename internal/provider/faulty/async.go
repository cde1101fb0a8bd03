package faulty

import "github.com/rdmaloop/rdmaloop/internal/provider"

type asyncQueue struct {
	object
	inner  provider.AsyncQueue
	events *mixer[provider.AsyncEvent]
}

func (d *device) NewAsyncQueue() (provider.AsyncQueue, error) {
	if err := d.check(NewAsyncQueue); err != nil {
		return nil, err
	}
	inner, err := d.inner.NewAsyncQueue()
	if err != nil {
		return nil, err
	}
	q := &asyncQueue{inner: inner}
	if q.events, err = newMixer[provider.AsyncEvent](inner); err != nil {
		return nil, err
	}
	q.init(d.p, d, "async queue")
	remember(d.p, d.p.async, q, struct{}{})
	if d.gone() {
		// The removal may have passed this subscriber by.
		q.events.Push(provider.AsyncEvent{Type: provider.AsyncDeviceFatal})
	}
	return q, nil
}

func (q *asyncQueue) FD() int { return q.events.FD() }

func (q *asyncQueue) Next() (provider.AsyncEvent, bool, error) {
	if err := q.p.fault(NextAsyncEvent); err != nil {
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

// translate makes e name a wrapper, and reports whether to pass it on.
func (q *asyncQueue) translate(e *provider.AsyncEvent) bool {
	p := q.p
	switch {
	case q.device.gone():
		return false
	case e.QP != nil:
		named := recall(p, p.qps, e.QP)
		if e.QP = named; named == nil {
			return false
		}
		// Such an event comes after the completions that led to it.
		named.settle()
		return e.Type != provider.AsyncLastWQEReached || !p.config.WithholdFlushes && q.device.require(provider.CapLastWQEEvent) == nil
	case e.CQ != nil:
		named := recall(p, p.cqs, e.CQ)
		e.CQ = named
		return named != nil
	case e.SRQ != nil:
		named := recall(p, p.srqs, e.SRQ)
		e.SRQ = named
		return named != nil
	}
	return true
}

func (q *asyncQueue) Close() error {
	return q.close(q.inner.Close, func() {
		forget(q.p, q.p.async, q)
		q.events.release()
	})
}
