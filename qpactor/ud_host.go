package qpactor

import (
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/actor"
	"github.com/rdmaloop/rdmaloop/internal/lane"
	"github.com/rdmaloop/rdmaloop/internal/udhook"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func (h *endpointHost) Attach(g udhook.Guest) { h.guest.Store(&g) }

func (h *endpointHost) Refusal() error {
	h.box.Lock()
	defer h.box.Unlock()
	return h.out.refusal
}

func (h *endpointHost) Reserve() error {
	h.box.Lock()
	defer h.box.Unlock()
	if h.out.refusal != nil {
		return h.out.refusal
	}
	if (*Endpoint)(h).backlog() >= actor.MaxTasks {
		h.out.blocked = true
		return ErrWouldBlock
	}
	h.life.unanswered++
	return nil
}

func (h *endpointHost) Answer(task func()) {
	h.box.Lock()
	defer h.box.Unlock()
	h.life.unanswered--
	(*Endpoint)(h).post(task)
}

func (h *endpointHost) Show(task func()) {
	h.box.Lock()
	defer h.box.Unlock()
	(*Endpoint)(h).show(task)
}

func (h *endpointHost) Destination() verbs.GID { return h.in.destination }

func (h *endpointHost) IsOwn(source verbs.GID, qp uint32) bool {
	return qp == h.link.QP.Number() && (source == h.local.Addr().As16() ||
		slices.ContainsFunc(h.port.Load().GIDs, func(entry verbs.GIDEntry) bool { return entry.GID == source }))
}

func (h *endpointHost) AfterSends(then func()) {
	h.box.Lock()
	defer h.box.Unlock()
	h.out.afterSends(func() { h.r.Post(then) })
}

func (h *endpointHost) Slowly(l *lane.Lane, step func() error, done func(error)) {
	e := (*Endpoint)(h)
	if e.phase >= draining {
		return
	}
	e.life.busy++
	l.Go(func() {
		err := step()
		e.r.Post(func() {
			done(err)
			e.stepDone(nil)
		})
	})
}
