//go:build cgo && linux

package rdmacore

/*
#include "datapath.h"
#include "library.h"
*/
import "C"

import (
	"cmp"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type qp struct {
	raw                  *C.struct_ibv_qp
	sendQueue, recvQueue workQueue
	object

	number uint32
	limits provider.QPLimits
	kind   provider.QPType
	hasSRQ bool
	// id is the CM id that drives the QP, if any.
	id *id
	// initial holds the attributes with which that id moved the QP to INIT.
	initial initialAttrs
	// changedSinceInit is set if the QP has since been given ECE options, or been through Modify.
	changedSinceInit atomic.Bool

	// destroyMu keeps the QP's destruction and its disconnect apart on iWARP. There Linux's
	// disconnect uses the QP without holding a reference, and could touch it after it was freed.
	destroyMu sync.Mutex

	groupsMu sync.Mutex
	// groups holds the groups that AttachMulticast has attached. The groups that the CM id's Join
	// has attached are in id.groups instead.
	groups map[group]struct{}
}

func (p *pd) NewQP(config provider.QPConfig) (provider.QP, error) {
	q, err := p.newQP(config)
	if err != nil {
		return nil, err
	}
	return q, nil
}

func (p *pd) newQP(config provider.QPConfig) (*qp, error) {
	sendCQ, _ := config.SendCQ.(*cq)
	recvCQ, _ := config.RecvCQ.(*cq)
	shared, _ := config.SRQ.(*srq)
	if sendCQ == nil || recvCQ == nil || (shared == nil && config.SRQ != nil) {
		return nil, errForeign
	}
	// The capacity leaves room for an SRQ.
	parents := append(make([]*object, 0, 4), &p.object, &sendCQ.object, &recvCQ.object)
	init := C.struct_ibv_qp_init_attr{
		send_cq:    sendCQ.raw,
		recv_cq:    recvCQ.raw,
		qp_type:    C.uint32_t(config.Type),
		sq_sig_all: C.int(cBool(config.SignalAll)),
	}
	if shared != nil {
		parents = append(parents, &shared.object)
		init.srq = shared.raw
		config.Limits.RecvDepth = 0
		config.Limits.RecvSGE = 0
	}
	init.cap = toCap(config.Limits)

	d := p.device
	q := &qp{kind: config.Type, hasSRQ: shared != nil}
	create := func() (errno error) {
		if err := d.checkQP(config); err != nil {
			return err
		}
		q.raw, errno = C.rl_ibv_create_qp(p.raw, &init) //nolint:gocritic // cgo's pointer check expands to 0 == 0
		return checkPointer(q.raw, errno)
	}
	if err := q.open(d, create, parents...); err != nil {
		return nil, err
	}
	q.number = uint32(q.raw.qp_num)
	q.setUpQueues(fromCap(init.cap))
	// This comes last, because from here on an async event can hand the QP to another goroutine.
	d.addEventSource(address(q.raw), &q.object, provider.AsyncEvent{QP: q})
	return q, nil
}

// setUpQueues records the capacities that the driver has granted, and which queues can be posted
// to.
func (q *qp) setUpQueues(granted provider.QPLimits) {
	q.limits = granted
	sendTag := untagged
	if q.kind == provider.UD {
		sendTag = tagUD
	}
	q.sendQueue = newWorkQueue(address(q.raw), sendTag)
	q.recvQueue = newWorkQueue(address(q.raw), untagged)
	if q.limits.SendDepth == 0 {
		q.sendQueue.unusable = errNoCapacity
	}
	if q.hasSRQ {
		q.recvQueue.unusable = errUsesSRQ
		q.limits.RecvDepth = 0
		q.limits.RecvSGE = 0
	} else if q.limits.RecvDepth == 0 {
		q.recvQueue.unusable = errNoCapacity
	}
}

func (d *device) checkQP(config provider.QPConfig) error {
	if config.Type == provider.UD {
		if err := d.require(provider.CapUD, "UD queue pairs"); err != nil {
			return err
		}
	} else if config.Type != provider.RC {
		return errs.Invalid("QP type %d is neither RC nor UD", config.Type)
	}
	info := &d.info
	limits := config.Limits
	return cmp.Or(
		errs.Within("the send depth", limits.SendDepth, 0, info.MaxSendDepth(config.Type, limits), info.Name),
		errs.Within("the receive depth", limits.RecvDepth, 0, info.MaxQueueDepth, info.Name),
		errs.Within("the number of send SGEs", limits.SendSGE, 0, info.MaxSGE, info.Name),
		errs.Within("the number of receive SGEs", limits.RecvSGE, 0, info.MaxSGE, info.Name),
		errs.Within("the inline size", limits.Inline, 0, info.MaxInline, info.Name),
	)
}

func (q *qp) Number() uint32                      { return q.number }
func (q *qp) Limits() provider.QPLimits           { return q.limits }
func (q *qp) Capabilities() provider.Capabilities { return q.device.info.Capabilities }

func (q *qp) Modify(attr provider.QPAttr, mask provider.QPAttrMask) error {
	return q.use(func() error {
		to, err := toQPAttr(attr, mask)
		if err != nil {
			return err
		}
		q.changedSinceInit.Store(true)
		return q.modify(&to, mask)
	})
}

func (q *qp) modify(attr *C.struct_ibv_qp_attr, mask provider.QPAttrMask) error {
	return checkResult(C.rl_ibv_modify_qp(q.raw, attr, C.int(mask)))
}

// moveTo changes the QP's state, and no other attribute.
func (q *qp) moveTo(state provider.QPState) error {
	return q.modify(&C.struct_ibv_qp_attr{qp_state: C.uint32_t(state)}, provider.AttrState)
}

func (q *qp) Query() (provider.QPAttr, error) {
	var attr C.struct_ibv_qp_attr
	err := q.use(func() error {
		var init C.struct_ibv_qp_init_attr
		//nolint:gocritic // cgo's pointer check expands to 0 == 0
		return checkResult(C.rl_ibv_query_qp(q.raw, &attr, C.int(knownAttrs), &init))
	})
	return fromQPAttr(&attr), err
}

// findQP returns the open QP that has the given number, or nil. It searches all of the device's
// queues.
func (d *device) findQP(number uint32) *qp {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, source := range d.eventSources {
		if q, ok := source.event.QP.(*qp); ok && q.number == number {
			return q
		}
	}
	return nil
}

var errAttached = fmt.Errorf("leave its multicast groups first: %w", syscall.EBUSY)

func (q *qp) Close() error {
	return q.closeIf(q.prepareClose, func() error {
		q.device.removeEventSource(address(q.raw))
		q.destroyMu.Lock()
		defer q.destroyMu.Unlock()
		return checkResult(C.rl_ibv_destroy_qp(q.raw))
	})
}

// prepareClose fails if the QP is in a multicast group, or if an event loop holds one of its queues
// through Borrow. Otherwise it takes the QP off its id.
func (q *qp) prepareClose() error {
	if len(q.groups) > 0 {
		return errAttached
	}
	if q.children.Load() > 0 {
		return fmt.Errorf("it belongs to a connection or an endpoint, so close that instead: %w", syscall.EBUSY)
	}
	if q.id != nil {
		return q.id.dropQP()
	}
	return nil
}
