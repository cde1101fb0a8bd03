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
func (i *id) drivesQP() bool { return i.qp != nil && !i.datagram && i.c.qp == nil }

// offer records the terms of a connect or accept. It needs i.mu.
func (i *id) offer(d *device, param provider.ConnParam) {
	depth := func(asked uint8, most int) uint8 { return uint8(min(int(asked), most, asManyAsPossible)) }
	i.channel.mu.Lock()
	defer i.channel.mu.Unlock()
	i.terms = terms{
		responderResources: depth(param.ResponderResources, d.info.MaxResponderResources),
		initiatorDepth:     depth(param.InitiatorDepth, d.info.MaxInitiatorDepth),
		rnrTimer:           param.MinRNRTimer,
		keepQP:             param.KeepQP,
		tune:               param.Tune,
	}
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

// readyQP takes the QP to RTS with what the handshake has settled. It needs i.mu or channel.mu.
func (i *id) readyQP(acceptance []byte) error {
	init, initErr := i.transitionTo(provider.StateInit)
	rtr, rtrErr := i.transitionTo(provider.StateRTR)
	rts, rtsErr := i.transitionTo(provider.StateRTS)
	err := cmp.Or(initErr, rtrErr, rtsErr)
	if err == nil {
		err = i.terms.apply(acceptance, &rtr.attr, &rts.attr)
	}
	for _, next := range []*transition{&init, &rtr, &rts} {
		if err == nil {
			err = i.explainMTU(next, i.qp.modify(&next.attr, next.mask))
		}
	}
	if err != nil {
		return fmt.Errorf("make the QP ready: %w", err)
	}
	return nil
}

func (t *terms) apply(acceptance []byte, rtr, rts *C.struct_ibv_qp_attr) error {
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
func (i *id) explainMTU(failed *transition, err error) error {
	if err == nil || failed.mask&provider.AttrPathMTU == 0 {
		return err
	}
	path := mtuBytes(failed.attr.path_mtu)
	if port, portErr := i.device().ActiveMTU(uint8(i.c.port_num)); portErr == nil && path > port {
		return fmt.Errorf("the dialler chose packets of %d bytes, and this port takes %d, so give both interfaces one MTU: %w",
			path, port, syscall.EMSGSIZE)
	}
	return err
}

// failQP flushes a QP that librdmacm does not know of, where it would flush its own. It needs i.mu or channel.mu.
func (i *id) failQP() error {
	if i.qp == nil || i.c.qp != nil {
		return nil
	}
	return i.qp.moveTo(provider.StateError, 0)
}

// confirm does for a connect response what librdmacm does when it has the QP. It needs channel.mu.
func (i *id) confirm(event *provider.Event) {
	err := i.takeECE(i.qp)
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
