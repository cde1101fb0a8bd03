//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// NewQP does the work of rdma_create_qp itself, so that the channel's Next need not be locked out
// while the QP is made.
func (i *id) NewQP(domain provider.PD, config provider.QPConfig) (provider.QP, error) {
	var q *qp
	err := i.useDevice(func(d *device) (err error) {
		p, ok := domain.(*pd)
		if !ok {
			return errForeign
		}
		if err := i.checkFit(p.device, config.Type); err != nil {
			return err
		}
		if q, err = p.newQP(config); err != nil {
			return err
		}
		if err := i.takeQP(d, q); err != nil {
			return errors.Join(err, q.Close())
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

func (i *id) AdoptQP(spare provider.QP) error {
	return i.useDevice(func(d *device) error {
		q, ok := spare.(*qp)
		if !ok {
			return errForeign
		}
		if err := i.checkFit(q.device, q.kind); err != nil {
			return err
		}
		return i.takeQP(d, q)
	})
}

// checkFit fails unless the id can take a QP of the given device and type. The caller holds i.mu.
func (i *id) checkFit(d *device, kind provider.QPType) error {
	switch {
	case d != i.device():
		return errForeign
	case i.qp.Load() != nil:
		return errs.Invalid("the id already has a QP")
	case i.datagram != (kind == provider.UD):
		return errs.Invalid("the QP's type does not suit the id's port space")
	}
	return nil
}

// takeQP makes a QP that is in RESET the id's own. The caller holds i.mu.
func (i *id) takeQP(d *device, q *qp) error {
	if err := i.initQP(d, q); err != nil {
		return err
	}
	q.id = i
	// librdmacm is told of the QP, through raw.qp, only on iWARP. On InfiniBand and RoCE it would
	// then attach a UD QP to groups, and move an RC QP through its states. This package does both
	// itself, in cm_multicast.go and cm_qp_state.go.
	if d.info.Transport != provider.TransportIWARP {
		i.qp.Store(q)
		return nil
	}
	return i.betweenEvents(func() error {
		i.qp.Store(q)
		i.raw.qp = q.raw
		return nil
	})
}

// initQP takes an RC QP to INIT, and a UD QP to RTS. The caller holds i.mu.
func (i *id) initQP(d *device, q *qp) error {
	init, err := i.transitionTo(provider.StateInit)
	if err != nil {
		return err
	}
	switch {
	case i.datagram:
		return q.startUD(&init)
	case d.info.Transport != provider.TransportIB:
		return q.enterInit(&init)
	case i.fromRequest:
		if err := i.takeECE(q); err != nil {
			return err
		}
	default:
		// The CM reveals a dialler's access rights only with the acceptance. They are nearly always
		// the rights that the previous dial got, so those serve as a guess. If the guess is right,
		// correctInit need not modify the QP again. A wrong guess is harmless, because a QP in INIT
		// takes no packets.
		init.attr.qp_access_flags = C.uint32_t(d.diallersAccess.Load())
	}
	if err := q.enterInit(&init); err != nil {
		return err
	}
	return i.offerECE(q)
}

// startUD takes a UD QP from RESET to RTS.
func (q *qp) startUD(init *transition) error {
	if err := q.enterInit(init); err != nil {
		return err
	}
	if err := q.moveTo(provider.StateRTR); err != nil {
		return err
	}
	rts := C.struct_ibv_qp_attr{qp_state: C.uint32_t(provider.StateRTS), sq_psn: 0}
	return q.modify(&rts, provider.AttrState|provider.AttrSendPSN)
}

// dropQP takes a closing QP off the id. It fails while a join has the QP attached to a group.
func (i *id) dropQP() error {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.betweenEvents(func() error {
		for _, m := range i.groups {
			if m.attached {
				return errAttached
			}
		}
		i.qp.Store(nil)
		i.raw.qp = nil
		return nil
	})
}

func (i *id) QPAttr(state provider.QPState) (attr provider.QPAttr, mask provider.QPAttrMask, err error) {
	err = i.useDevice(func(*device) error {
		next, err := i.transitionTo(state)
		if err != nil {
			return err
		}
		attr = fromQPAttr(&next.attr)
		mask = next.mask
		return nil
	})
	return attr, mask, err
}
