//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// On InfiniBand and RoCE, this file moves an id's RC QP through its states. librdmacm could do that
// too, but only with the attributes that the kernel's CM has chosen.

// asManyAsPossible is librdmacm's depth for "the device's limit".
const asManyAsPossible = 0xff

// connSettings holds what this side asked for in its connect or accept.
type connSettings struct {
	responderResources, initiatorDepth, rnrTimer uint8
	keepQP                                       bool
	tune                                         func(acceptance []byte, t *provider.Tuning)
}

// drivesQP reports whether the id has an RC QP that librdmacm does not know of, and that this file
// must therefore move through its states. The caller holds i.mu or channel.mu.
func (i *id) drivesQP() bool { return i.qp.Load() != nil && !i.datagram && i.raw.qp == nil }

// recordSettings keeps the settings of a connect or accept for later steps. The caller holds i.mu.
func (i *id) recordSettings(d *device, param provider.ConnParam) {
	depth := func(asked uint8, most int) uint8 { return uint8(min(int(asked), most, asManyAsPossible)) }
	i.settings.Store(&connSettings{
		responderResources: depth(param.ResponderResources, d.info.MaxResponderResources),
		initiatorDepth:     depth(param.InitiatorDepth, d.info.MaxInitiatorDepth),
		rnrTimer:           param.MinRNRTimer,
		keepQP:             param.KeepQP,
		tune:               param.Tune,
	})
}

// ownSettings returns the recorded settings, or the zero value before the connect or accept.
func (i *id) ownSettings() connSettings {
	if t := i.settings.Load(); t != nil {
		return *t
	}
	return connSettings{}
}

// transition holds the attributes that take a QP into one state.
type transition struct {
	attr C.struct_ibv_qp_attr
	mask provider.QPAttrMask
}

// transitionTo asks the CM for the attributes that take the id's QP into state. The caller holds
// i.mu or channel.mu.
func (i *id) transitionTo(state provider.QPState) (transition, error) {
	attr := C.struct_ibv_qp_attr{qp_state: C.uint32_t(state)}
	var mask C.int
	result, errno := C.rl_rdma_init_qp_attr(i.raw, &attr, &mask)
	if i.fromRequest && i.tos != nil {
		// The CM gives an acceptor the dialler's traffic class, even if the listener has set a
		// class of its own. The listener's class is put back here.
		attr.ah_attr.grh.traffic_class = C.uint8_t(*i.tos)
	}
	return transition{attr: attr, mask: provider.QPAttrMask(mask) & knownAttrs}, checkErrno(result, errno)
}

// initialAttrs are the attributes that an RC QP gets when it enters INIT.
type initialAttrs struct {
	access    uint32
	pkeyIndex uint16
	port      uint8
}

func (t *transition) initialAttrs() initialAttrs {
	return initialAttrs{
		access:    uint32(t.attr.qp_access_flags),
		pkeyIndex: uint16(t.attr.pkey_index),
		port:      uint8(t.attr.port_num),
	}
}

// enterInit moves the QP to INIT, from RESET or from INIT.
func (q *qp) enterInit(init *transition) error {
	q.initial = init.initialAttrs()
	q.changedSinceInit.Store(false)
	return q.modify(&init.attr, init.mask)
}

// correctInit repeats the step to INIT with the attributes that the handshake has settled.
// librdmacm always repeats that step, but correctInit skips it if nothing would change.
func (i *id) correctInit(q *qp) error {
	if i.fromRequest && !q.changedSinceInit.Load() {
		// An acceptor's QP entered INIT after the request, when the attributes were already final.
		return nil
	}
	init, err := i.transitionTo(provider.StateInit)
	if err != nil {
		return err
	}
	settled := init.initialAttrs()
	if !i.fromRequest {
		q.device.diallersAccess.Store(settled.access)
	}
	if settled == q.initial && !q.changedSinceInit.Load() {
		return nil
	}
	return q.enterInit(&init)
}

// readyQP takes the id's QP from INIT to RTS, with the attributes that the handshake has settled.
// On both sides, acceptance is the private data that was passed to Accept. The caller holds i.mu or
// channel.mu.
func (i *id) readyQP(acceptance []byte) error {
	if err := i.moveQPToRTS(acceptance); err != nil {
		return fmt.Errorf("make the QP ready: %w", err)
	}
	return nil
}

func (i *id) moveQPToRTS(acceptance []byte) error {
	q := i.qp.Load()
	if err := i.correctInit(q); err != nil {
		return err
	}
	rtr, err := i.transitionTo(provider.StateRTR)
	if err != nil {
		return err
	}
	rts, err := i.transitionTo(provider.StateRTS)
	if err != nil {
		return err
	}
	if err := i.ownSettings().apply(acceptance, &rtr.attr, &rts.attr); err != nil {
		return err
	}
	if err := q.modify(&rtr.attr, rtr.mask); err != nil {
		return i.explainMTU(&rtr, err)
	}
	return q.modify(&rts.attr, rts.mask)
}

// apply adjusts the CM's attributes for RTR and RTS to this side's settings, and lets the user's
// Tune function change them.
func (s connSettings) apply(acceptance []byte, rtr, rts *C.struct_ibv_qp_attr) error {
	rtr.min_rnr_timer = C.uint8_t(s.rnrTimer)
	rtr.max_dest_rd_atomic = min(rtr.max_dest_rd_atomic, C.uint8_t(s.responderResources))
	rts.max_rd_atomic = min(rts.max_rd_atomic, C.uint8_t(s.initiatorDepth))
	if s.tune == nil {
		return nil
	}
	chosen := provider.Tuning{
		PathMTU:    mtuBytes(rtr.path_mtu),
		ACKTimeout: uint8(rts.timeout),
		RetryCount: uint8(rts.retry_cnt),
	}
	tuned := chosen
	s.tune(acceptance, &tuned)
	rtr.path_mtu = mtuCode(tuned.PathMTU)
	rts.timeout = C.uint8_t(tuned.ACKTimeout)
	rts.retry_cnt = C.uint8_t(tuned.RetryCount)
	if tuned.PathMTU != chosen.PathMTU && rtr.path_mtu == 0 {
		return errPathMTU(tuned.PathMTU)
	}
	const maxACKTimeout, maxRetryCount = 31, 7
	return cmp.Or(
		errs.Within("the ACK timeout", int(tuned.ACKTimeout), 0, maxACKTimeout, "a QP"),
		errs.Within("the retry count", int(tuned.RetryCount), 0, maxRetryCount, "a QP"),
	)
}

// explainMTU explains a failed step to RTR, if the path's MTU is larger than the port's. bnxt_re
// and hns refuse such a path with a bare EINVAL. In any other case it returns err.
func (i *id) explainMTU(rtr *transition, err error) error {
	port, portErr := i.device().queryPort(uint8(i.raw.port_num))
	pathMTU := mtuBytes(rtr.attr.path_mtu)
	portMTU := mtuBytes(port.active_mtu)
	if portErr != nil || pathMTU <= portMTU {
		return err
	}
	return fmt.Errorf("the dialler chose packets of %d bytes, and this port takes %d, "+
		"so give both interfaces one MTU: %w", pathMTU, portMTU, syscall.EMSGSIZE)
}

// failQP moves the id's QP to the error state, which flushes it. It is called wherever librdmacm
// would fail a QP of its own. On iWARP, where librdmacm knows of the QP, it does nothing. The
// caller holds i.mu or channel.mu.
func (i *id) failQP() error {
	q := i.qp.Load()
	if q == nil || i.raw.qp != nil {
		return nil
	}
	return q.moveTo(provider.StateError)
}

// answerConnectResponse finishes a dialler's handshake, as librdmacm does for a QP that it knows
// of. It turns the event into EventEstablished, or into EventConnectError if a step fails. The
// caller holds channel.mu.
func (i *id) answerConnectResponse(event *provider.Event) {
	if err := i.finishDial(event.Conn.PrivateData); err != nil {
		_ = i.failQP() // The event reports the first failure.
		setFailure(event, provider.EventConnectError, err)
		return
	}
	event.Type = provider.EventEstablished
}

func (i *id) finishDial(acceptance []byte) error {
	if err := i.takeECE(i.qp.Load()); err != nil {
		return err
	}
	if err := i.readyQP(acceptance); err != nil {
		return err
	}
	result, errno := C.rl_rdma_establish(i.raw)
	return checkErrno(result, errno)
}
