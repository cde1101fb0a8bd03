package qpactor

import (
	"slices"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// All of this file runs on the reactor.

// Flush moves an endpoint's queued work into its device's batch.
func (v *endpointReactor) Flush() {
	e := (*Endpoint)(v)
	e.box.Lock()
	e.marked = false
	e.repostSpent()
	if e.phase == running && !e.life.halted && !e.repair.active {
		e.pump()
		e.link.EndSends()
	}
	halted, closing := e.life.halted, e.life.closing && e.phase == running
	over := closing && e.out.outstanding() == 0
	e.box.Unlock()
	if halted || over {
		e.stop(nil)
	} else if closing {
		e.keepLimit(e.set.CloseTimeout)
	}
}

// pump needs the lock.
func (e *Endpoint) pump() {
	q, k := &e.out, e.link
	for from := q.next(); from != nil && k.Room(); from = q.next() {
		o := from.At(0)
		if o.handle == nil && !e.findHandle(o) {
			return
		}
		switch {
		case o.handle.AH == nil:
			q.parked[o.handle].Push(*o)
		case e.postDatagram(o):
			q.flying.Push(*o)
		default:
			return
		}
		from.Drop()
	}
}

// findHandle reports false if o must wait until a handle is no longer in use.
func (e *Endpoint) findHandle(o *outgoing) bool {
	q := &e.out
	if o.handle = q.handles.Use(&o.to.Path); o.handle != nil {
		return true
	}
	entry, evicted := q.handles.Add(o.to.Path)
	if entry == nil {
		return false
	}
	o.handle = entry
	if q.parked == nil {
		q.parked = map[*ahcache.Entry]*fifo.Queue[outgoing]{}
	}
	q.parked[entry] = new(fifo.Queue[outgoing])
	path := o.to.Path
	var made *verbs.AH
	(*endpointHost)(e).Slowly(e.r.Lanes.Address, func() (err error) {
		if evicted != nil {
			e.closeHandle(evicted)
		}
		if !e.isStopping() {
			made, err = e.device.PD.NewAH(path)
		}
		return err
	}, func(err error) { e.handleMade(entry, made, err) })
	return true
}

func (e *Endpoint) closeHandle(ah *verbs.AH) {
	if err := ah.Close(); err != nil {
		e.r.Log.Warn("could not destroy an address handle", zap.Stringer("actor", e), zap.Error(err))
	}
}

func (e *Endpoint) handleMade(entry *ahcache.Entry, made *verbs.AH, err error) {
	if made == nil && err == nil {
		return
	}
	e.box.Lock()
	defer e.box.Unlock()
	q := &e.out
	waiting := q.parked[entry]
	delete(q.parked, entry)
	if entry.AH = made; made != nil {
		q.handlesMade++
	}
	for ; waiting.Len() > 0; waiting.Drop() {
		if err != nil {
			e.settle(waiting.At(0), err)
		} else {
			q.ready.Push(*waiting.At(0))
		}
	}
	e.afterResults()
}

// postDatagram reports false if o must wait.
func (e *Endpoint) postDatagram(o *outgoing) bool {
	k, size := e.link, int(o.size)
	if !k.RoomForAddress() {
		e.touch()
		return false
	}
	inline := k.FitsInline(size)
	if !inline && (o.buf == nil || !e.device.Owns(o.buf)) {
		registered := k.Buffer(e.device.Sends, size)
		if registered == nil {
			return false
		}
		copy(registered.Payload(size), o.bytes())
		o.cargo().Discard(nil)
		o.buf, o.offset, o.held = registered, bufpool.Headroom, false
	}
	op := provider.OpSend
	if o.hasImmediate {
		op = provider.OpSendImmediate
	}
	wr := k.AddSend(op)
	wr.Immediate, wr.RemoteQP, wr.RemoteKey = o.immediate, o.to.QPNumber, o.to.QKey
	k.Address(wr, handle.Get[provider.AH](o.handle.AH))
	if inline {
		k.Inline(wr, 0, o.bytes())
	} else {
		k.Gather(wr, o.buf, int(o.offset), size)
	}
	return true
}

func (v *endpointReactor) Sent(wc *verbs.Completion) {
	e := (*Endpoint)(v)
	if e.set.OnCompletion != nil {
		e.showCompletion(wc)
	}
	e.box.Lock()
	e.landed(e.link.SendsAfter(wc))
	e.afterResults()
	e.box.Unlock()
	if e.repair.active {
		e.reviveWhenQuiet()
	}
}

func (v *endpointReactor) Fed() {
	v.box.Lock()
	defer v.box.Unlock()
	(*Endpoint)(v).touch()
}

// landed settles all but the latest keep of the datagrams in flight as sent. The lock must be held.
func (e *Endpoint) landed(keep int) {
	for flying := &e.out.flying; flying.Len() > keep; flying.Drop() {
		e.settle(flying.At(0), nil)
	}
}

// settle gives a datagram its one result. The lock must be held.
func (e *Endpoint) settle(o *outgoing, cause error) {
	q := &e.out
	o.cargo().Discard(nil)
	if o.handle != nil {
		q.handles.Release(o.handle)
	}
	q.queued -= o.cost()
	if o.reply {
		q.replies -= o.cost()
	}
	if cause == nil {
		q.sent++
		q.bytes += uint64(o.size)
		e.r.Traffic.MessagesOut++
		e.r.Traffic.BytesOut += uint64(o.size)
	} else {
		e.notSent(o.to, cause)
	}
	if len(q.flushes) > 0 {
		q.flushes = slices.DeleteFunc(q.flushes, func(w *flushWaiter) bool {
			if o.serial < w.before {
				if w.left--; w.left == 0 {
					w.then()
				}
			}
			return w.left == 0
		})
	}
}

func (e *Endpoint) notSent(to Peer, cause error) {
	e.out.unsent++
	e.r.Counters.Dropped.Add(1)
	if e.out.failure == nil {
		e.out.failure = sendError(to, cause)
	}
	// OnClose speaks for what is lost with the endpoint.
	if e.set.OnSendError != nil && e.phase < draining {
		e.show(func() { e.set.OnSendError(e, to, sendError(to, cause)) })
	}
}

// afterResults wakes whatever waited for the send queue. The lock must be held.
func (e *Endpoint) afterResults() {
	if e.out.blocked {
		e.noteRoom()
	}
	if e.in.writableDue || e.deliverable() {
		e.box.WakeInBatch()
	}
	if e.out.next() != nil || e.life.closing {
		e.touch()
	}
}

// failAll settles every datagram that is left. The lock must be held.
func (e *Endpoint) failAll(cause error) {
	q := &e.out
	queues := []*fifo.Queue[outgoing]{&q.flying, &q.flushed, &q.ready, &q.fresh}
	for _, waiting := range q.parked {
		queues = append(queues, waiting)
	}
	q.parked = nil
	for _, queue := range queues {
		for ; queue.Len() > 0; queue.Drop() {
			e.settle(queue.At(0), cause)
		}
		queue.Trim()
	}
}
