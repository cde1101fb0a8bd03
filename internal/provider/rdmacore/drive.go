//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// On InfiniBand and RoCE this file moves an id's RC QP through its states. librdmacm
// would do that too, but only with the attributes that the kernel's CM has chosen.

// asManyAsPossible is librdmacm's depth for "the device's limit".
const asManyAsPossible = 0xff

// terms is what this side brought to the handshake.
type terms struct {
	responderResources, initiatorDepth, rnrTimer uint8
	keepQP                                       bool
	tune                                         func(acceptance []byte, t *provider.Tuning)
}

// drivesQP reports whether the id has an RC QP that librdmacm does not know of. It needs i.mu or channel.mu.
func (i *id) drivesQP() bool { return i.qp.Load() != nil && !i.datagram && i.c.qp == nil }

// offer records the terms of a connect or accept. It needs i.mu.
func (i *id) offer(d *device, param provider.ConnParam) {
	depth := func(asked uint8, most int) uint8 { return uint8(min(int(asked), most, asManyAsPossible)) }
	i.terms.Store(&terms{
		responderResources: depth(param.ResponderResources, d.info.MaxResponderResources),
		initiatorDepth:     depth(param.InitiatorDepth, d.info.MaxInitiatorDepth),
		rnrTimer:           param.MinRNRTimer,
		keepQP:             param.KeepQP,
		tune:               param.Tune,
	})
}

// ownTerms is the zero value before the connect or accept.
func (i *id) ownTerms() terms {
	if t := i.terms.Load(); t != nil {
		return *t
	}
	return terms{}
}

// transition is what takes a QP into one state.
type transition struct {
	attr C.struct_ibv_qp_attr
	mask provider.QPAttrMask
}

// transitionTo asks the CM for a transition. It needs i.mu or channel.mu.
func (i *id) transitionTo(state provider.QPState) (transition, error) {
	attr := C.struct_ibv_qp_attr{qp_state: C.uint32_t(state)}
	var mask C.int
	result, errno := C.rl_rdma_init_qp_attr(i.c, &attr, &mask)
	if i.requested && i.tos != nil {
		// The CM gives an acceptor the dialler's class, whatever the listener was told.
		attr.ah_attr.grh.traffic_class = C.uint8_t(*i.tos)
	}
	return transition{attr, provider.QPAttrMask(mask) & knownAttrs}, check(result, errno)
}

// initialAttrs is what an RC QP gets with INIT.
type initialAttrs struct {
	access    uint32
	pkeyIndex uint16
	port      uint8
}

func (t *transition) initialAttrs() initialAttrs {
	return initialAttrs{uint32(t.attr.qp_access_flags), uint16(t.attr.pkey_index), uint8(t.attr.port_num)}
}

// enterInit moves the QP to INIT, from RESET or from INIT.
func (q *qp) enterInit(init *transition) error {
	q.initial = init.initialAttrs()
	q.changed.Store(false)
	return q.modify(&init.attr, init.mask)
}

// correctInit repeats INIT, as librdmacm always does, if that would change anything.
func (i *id) correctInit(q *qp) error {
	if i.requested && !q.changed.Load() {
		// An acceptor's first INIT came after the request, which settles it.
		return nil
	}
	init, err := i.transitionTo(provider.StateInit)
	if err != nil {
		return err
	}
	settled := init.initialAttrs()
	if !i.requested {
		q.device.diallersAccess.Store(settled.access)
	}
	if settled == q.initial && !q.changed.Load() {
		return nil
	}
	return q.enterInit(&init)
}

// readyQP takes the QP from INIT to RTS with what the handshake has settled. It needs i.mu or channel.mu.
func (i *id) readyQP(acceptance []byte) error {
	q := i.qp.Load()
	initErr := i.correctInit(q)
	rtr, rtrErr := i.transitionTo(provider.StateRTR)
	rts, rtsErr := i.transitionTo(provider.StateRTS)
	err := cmp.Or(initErr, rtrErr, rtsErr)
	if err == nil {
		err = i.ownTerms().apply(acceptance, &rtr.attr, &rts.attr)
	}
	if err == nil {
		err = i.explainMTU(&rtr, q.modify(&rtr.attr, rtr.mask))
	}
	if err == nil {
		err = q.modify(&rts.attr, rts.mask)
	}
	if err != nil {
		return fmt.Errorf("make the QP ready: %w", err)
	}
	return nil
}

func (t terms) apply(acceptance []byte, rtr, rts *C.struct_ibv_qp_attr) error {
	rtr.min_rnr_timer = C.uint8_t(t.rnrTimer)
	rtr.max_dest_rd_atomic = min(rtr.max_dest_rd_atomic, C.uint8_t(t.responderResources))
	rts.max_rd_atomic = min(rts.max_rd_atomic, C.uint8_t(t.initiatorDepth))
	if t.tune == nil {
		return nil
	}
	chosen := provider.Tuning{PathMTU: mtuBytes(rtr.path_mtu), ACKTimeout: uint8(rts.timeout), RetryCount: uint8(rts.retry_cnt)}
	tuned := chosen
	t.tune(acceptance, &tuned)
	rtr.path_mtu, rts.timeout, rts.retry_cnt = mtuCode(tuned.PathMTU), C.uint8_t(tuned.ACKTimeout), C.uint8_t(tuned.RetryCount)
	if tuned.PathMTU != chosen.PathMTU && rtr.path_mtu == 0 {
		return errPathMTU(tuned.PathMTU)
	}
	return cmp.Or(inRange("the ACK timeout", int(tuned.ACKTimeout), 0, 31), inRange("the retry count", int(tuned.RetryCount), 0, 7))
}

// explainMTU names the cause where a driver refuses packets that its port cannot take, as bnxt_re and hns do with a bare EINVAL.
func (i *id) explainMTU(rtr *transition, err error) error {
	if err == nil {
		return err
	}
	path := mtuBytes(rtr.attr.path_mtu)
	if port, portErr := i.device().queryPort(uint8(i.c.port_num)); portErr == nil && path > mtuBytes(port.active_mtu) {
		return fmt.Errorf("the dialler chose packets of %d bytes, and this port takes %d, so give both interfaces one MTU: %w",
			path, mtuBytes(port.active_mtu), syscall.EMSGSIZE)
	}
	return err
}

// failQP flushes a QP that librdmacm does not know of, where it would flush its own. It needs i.mu or channel.mu.
func (i *id) failQP() error {
	q := i.qp.Load()
	if q == nil || i.c.qp != nil {
		return nil
	}
	return q.moveTo(provider.StateError, 0)
}

// confirm does for a connect response what librdmacm does when it has the QP. It needs channel.mu.
func (i *id) confirm(event *provider.Event) {
	err := i.takeECE(i.qp.Load())
	if err == nil {
		err = i.readyQP(event.Conn.PrivateData)
	}
	if err == nil {
		result, errno := C.rl_rdma_establish(i.c)
		err = check(result, errno)
	}
	event.Type = provider.EventEstablished
	if err != nil {
		_ = i.failQP() // the event carries the first failure
		event.Type, event.Status, event.Cause = provider.EventConnectError, statusOf(err), err
	}
}
