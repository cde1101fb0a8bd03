//go:build cgo && linux

package rdmacore

/*
#include "datapath.h"
#include "library.h"
*/
import "C"

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type qp struct {
	c                    *C.struct_ibv_qp
	sendQueue, recvQueue workQueue
	object

	number uint32
	limits provider.QPLimits
	kind   provider.QPType
	hasSRQ bool
	// id is the id that drives the QP, if any.
	id *id
	// initial is what that id has given it for INIT. changed is set if it has had ECE options or a Modify since.
	initial initialAttrs
	changed atomic.Bool

	groupsMu sync.Mutex
	// groups holds what AttachMulticast attached. The id keeps track of its own joins.
	groups map[group]struct{}
}

// group is a multicast group as the device knows it.
type group struct {
	gid provider.GID
	lid uint16
}

func (p *pd) NewQP(config provider.QPConfig) (provider.QP, error) {
	q, err := p.newQP(config)
	if err != nil {
		return nil, err
	}
	q.publish()
	return q, nil
}

func (p *pd) newQP(config provider.QPConfig) (*qp, error) {
	sendCQ, _ := config.SendCQ.(*cq)
	recvCQ, _ := config.RecvCQ.(*cq)
	shared, _ := config.SRQ.(*srq)
	if sendCQ == nil || recvCQ == nil || shared == nil && config.SRQ != nil {
		return nil, errForeign
	}
	parents := append(make([]*object, 0, 4), &p.object, &sendCQ.object, &recvCQ.object)
	init := C.struct_ibv_qp_init_attr{
		send_cq: sendCQ.c, recv_cq: recvCQ.c,
		qp_type: C.uint32_t(config.Type), sq_sig_all: C.int(flag(config.SignalAll)),
	}
	if shared != nil {
		parents, init.srq = append(parents, &shared.object), shared.c
		config.Limits.RecvDepth, config.Limits.RecvSGE = 0, 0
	}
	init.cap = toCap(config.Limits)

	q, d := &qp{kind: config.Type, hasSRQ: shared != nil}, p.device
	if err := q.open(d, func() (errno error) {
		if err := d.checkQP(config); err != nil {
			return err
		}
		q.c, errno = C.rl_ibv_create_qp(p.c, &init) //nolint:gocritic // cgo's pointer check expands to 0 == 0
		return made(q.c, errno)
	}, parents...); err != nil {
		return nil, err
	}

	q.number, q.limits = uint32(q.c.qp_num), fromCap(init.cap)
	q.sendQueue, q.recvQueue = newWorkQueue(address(q.c), config.Type == provider.UD), newWorkQueue(address(q.c), false)
	if q.limits.SendDepth == 0 {
		q.sendQueue.refusal = errNoCapacity
	}
	if q.hasSRQ {
		q.recvQueue.refusal, q.limits.RecvDepth, q.limits.RecvSGE = errUsesSRQ, 0, 0
	} else if q.limits.RecvDepth == 0 {
		q.recvQueue.refusal = errNoCapacity
	}
	return q, nil
}

// publish lets async events name a finished QP.
func (q *qp) publish() { q.device.addSubject(address(q.c), &q.object, provider.AsyncEvent{QP: q}) }

func (d *device) checkQP(config provider.QPConfig) error {
	var unusable error
	if config.Type == provider.UD {
		unusable = d.require(provider.CapUD, "UD queue pairs")
	} else if config.Type != provider.RC {
		unusable = invalid("QP type %d is neither RC nor UD", config.Type)
	}
	return cmp.Or(
		unusable,
		inRange("the send depth", config.Limits.SendDepth, 0, d.info.MaxSendDepth(config.Type, config.Limits)),
		inRange("the receive depth", config.Limits.RecvDepth, 0, d.info.MaxQueueDepth),
		inRange("the number of send SGEs", config.Limits.SendSGE, 0, d.info.MaxSGE),
		inRange("the number of receive SGEs", config.Limits.RecvSGE, 0, d.info.MaxSGE),
		inRange("the inline size", config.Limits.Inline, 0, d.info.MaxInline),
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
		q.changed.Store(true)
		return q.modify(&to, mask)
	})
}

func (q *qp) modify(attr *C.struct_ibv_qp_attr, mask provider.QPAttrMask) error {
	return returned(C.rl_ibv_modify_qp(q.c, attr, C.int(mask)))
}

func (q *qp) moveTo(state provider.QPState, mask provider.QPAttrMask) error {
	return q.modify(&C.struct_ibv_qp_attr{qp_state: C.uint32_t(state)}, provider.AttrState|mask)
}

func (q *qp) Query() (provider.QPAttr, error) {
	var attr C.struct_ibv_qp_attr
	err := q.use(func() error {
		var init C.struct_ibv_qp_init_attr
		return returned(C.rl_ibv_query_qp(q.c, &attr, C.int(knownAttrs), &init)) //nolint:gocritic // cgo's pointer check expands to 0 == 0
	})
	return fromQPAttr(&attr), err
}

func (q *qp) AttachMulticast(gid provider.GID, lid uint16) error {
	return q.use(func() error {
		if err := q.device.require(provider.CapMulticast, "multicast"); err != nil {
			return err
		}
		q.groupsMu.Lock()
		defer q.groupsMu.Unlock()
		if err := q.attach(group{gid, lid}); err != nil {
			return err
		}
		if q.groups == nil {
			q.groups = map[group]struct{}{}
		}
		q.groups[group{gid, lid}] = struct{}{}
		return nil
	})
}

func (q *qp) DetachMulticast(gid provider.GID, lid uint16) error {
	return q.use(func() error {
		if err := q.device.require(provider.CapMulticast, "multicast"); err != nil {
			return err
		}
		q.groupsMu.Lock()
		defer q.groupsMu.Unlock()
		g := group{gid, lid}
		if _, attached := q.groups[g]; !attached {
			return invalid("the QP was not attached to that group")
		}
		delete(q.groups, g)
		return q.detach(g)
	})
}

// words is the GID with the alignment that C gives it.
func (g group) words() *C.uint64_t {
	return &[]C.uint64_t{
		C.uint64_t(binary.NativeEndian.Uint64(g.gid[:8])), C.uint64_t(binary.NativeEndian.Uint64(g.gid[8:])),
	}[0]
}

// attaching keeps attaches apart from detaches. With the two at once, Soft-RoCE was seen
// to leave a QP that could not be destroyed; the likely cause is a group freed under the attach.
var attaching sync.Mutex

func (q *qp) attach(g group) error {
	attaching.Lock()
	defer attaching.Unlock()
	return returned(C.rl_ibv_attach_mcast(q.c, g.words(), C.uint16_t(g.lid)))
}

func (q *qp) detach(g group) error {
	attaching.Lock()
	defer attaching.Unlock()
	err := returned(C.rl_ibv_detach_mcast(q.c, g.words(), C.uint16_t(g.lid)))
	if errors.Is(err, syscall.EINVAL) {
		// The kernel does not count attachments, so the first of two to end took both.
		return nil
	}
	return q.device.unlessGone(err)
}

var errAttached = fmt.Errorf("leave its multicast groups first: %w", syscall.EBUSY)

func (q *qp) Close() error {
	return q.closeIf(func() error {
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
	}, func() error {
		q.device.dropSubject(address(q.c))
		return returned(C.rl_ibv_destroy_qp(q.c))
	})
}
