//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"
	"errors"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// NewQP does the work of rdma_create_qp itself, so that it does not exclude Next.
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
		q.publish()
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

func (i *id) AdoptQP(made provider.QP) error {
	return i.useDevice(func(d *device) error {
		q, ok := made.(*qp)
		if !ok {
			return errForeign
		}
		if err := i.checkFit(q.device, q.kind); err != nil {
			return err
		}
		return i.takeQP(d, q)
	})
}

// checkFit fails unless the id can take a QP of that device and type. It needs i.mu.
func (i *id) checkFit(d *device, kind provider.QPType) error {
	switch {
	case d != i.device():
		return errForeign
	case i.qp.Load() != nil:
		return invalid("the id already has a QP")
	case i.datagram != (kind == provider.UD):
		return invalid("the QP's type does not suit the id's port space")
	}
	return nil
}

// takeQP makes a QP that is in RESET the id's own. It needs i.mu.
func (i *id) takeQP(d *device, q *qp) error {
	if err := i.initQP(d, q); err != nil {
		return err
	}
	q.id = i
	// The library would attach a UD QP to groups behind our back, and drive.go moves an RC QP everywhere but on iWARP.
	if d.info.Transport != provider.TransportIWARP {
		i.qp.Store(q)
		return nil
	}
	return i.betweenEvents(func() error {
		i.qp.Store(q)
		i.c.qp = q.c
		return nil
	})
}

// initQP takes an RC QP to INIT, and a UD QP to RTS.
func (i *id) initQP(d *device, q *qp) error {
	negotiates := !i.datagram && d.info.Transport == provider.TransportIB
	init, err := i.transitionTo(provider.StateInit)
	if err == nil && negotiates && i.requested {
		err = i.takeECE(q)
	}
	if negotiates && !i.requested {
		// The CM names a dialler's rights only with the acceptance. They are nearly always the last one's, and
		// then readyQP has nothing to correct. Until then the QP takes no packets, so a wrong guess opens nothing.
		init.attr.qp_access_flags = C.uint32_t(d.diallersAccess.Load())
	}
	if err == nil {
		err = q.enterInit(&init)
	}
	if err == nil && negotiates {
		err = i.offerECE(q)
	}
	if err != nil || !i.datagram {
		return err
	}
	if err := q.moveTo(provider.StateRTR, 0); err != nil {
		return err
	}
	return q.moveTo(provider.StateRTS, provider.AttrSendPSN)
}

// dropQP takes a closing QP off the id, unless a join has attached it.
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
		i.c.qp = nil
		return nil
	})
}

func (i *id) QPAttr(state provider.QPState) (attr provider.QPAttr, mask provider.QPAttrMask, err error) {
	err = i.useDevice(func(*device) error {
		next, err := i.transitionTo(state)
		if err == nil {
			attr, mask = fromQPAttr(&next.attr), next.mask
		}
		return err
	})
	return attr, mask, err
}

// dataLimits is how much private data each message carries.
type dataLimits struct{ connect, accept, reject int }

func (i *id) dataLimits(d *device) dataLimits {
	switch {
	case d.info.Transport == provider.TransportIWARP:
		// The length is one byte, and MPA revision 2 takes four of those bytes.
		return dataLimits{251, 251, 251}
	case i.datagram:
		return dataLimits{180, 136, 136}
	default:
		return dataLimits{56, 196, 148}
	}
}

func checkData(data []byte, limit int) error {
	if len(data) > limit {
		return invalid("%d bytes of private data exceed this transport's limit of %d", len(data), limit)
	}
	return nil
}

// dataPointer copies, because cgo would inspect all of whatever the caller's bytes are part of.
func dataPointer(data []byte) unsafe.Pointer {
	return unsafe.Pointer(unsafe.SliceData(append([]byte(nil), data...)))
}

func (i *id) toConnParam(d *device, param provider.ConnParam, dataLimit int) (C.struct_rdma_conn_param, error) {
	if q := i.qp.Load(); q != nil {
		param.QP, param.SRQ = q.number, q.hasSRQ
	}
	depth := func(what string, value uint8, most int) error {
		if i.datagram || value == asManyAsPossible {
			return nil
		}
		return inRange(what, int(value), 0, most)
	}
	err := cmp.Or(
		checkData(param.PrivateData, dataLimit),
		depth("the number of responder resources", param.ResponderResources, d.info.MaxResponderResources),
		depth("the initiator depth", param.InitiatorDepth, d.info.MaxInitiatorDepth),
	)
	return C.struct_rdma_conn_param{
		private_data_len:    C.uint8_t(len(param.PrivateData)),
		responder_resources: C.uint8_t(param.ResponderResources),
		initiator_depth:     C.uint8_t(param.InitiatorDepth),
		retry_count:         C.uint8_t(param.RetryCount),
		rnr_retry_count:     C.uint8_t(param.RNRRetryCount),
		srq:                 flag(param.SRQ),
		qp_num:              C.uint32_t(param.QP),
	}, err
}

func (i *id) Connect(param provider.ConnParam) error {
	return i.useDevice(func(d *device) error {
		if i.datagram {
			if err := d.require(provider.CapUD, "UD service"); err != nil {
				return err
			}
		}
		to, err := i.toConnParam(d, param, i.dataLimits(d).connect)
		if err != nil {
			return err
		}
		i.offer(d, param)
		result, errno := C.rl_connect(i.c, to, dataPointer(param.PrivateData))
		return check(result, errno)
	})
}

// answer is for the calls that reply to a connect request.
func (i *id) answer(call func(*device) error) error {
	return i.useDevice(func(d *device) error {
		if !i.requested {
			return invalid("the id has no connect request to answer")
		}
		return call(d)
	})
}

func (i *id) Accept(param provider.ConnParam) error {
	return i.answer(func(d *device) error {
		to, err := i.toConnParam(d, param, i.dataLimits(d).accept)
		if err != nil {
			return err
		}
		i.offer(d, param)
		if i.drivesQP() {
			if err := i.readyQP(param.PrivateData); err != nil {
				return err
			}
		}
		result, errno := C.rl_accept(i.c, to, dataPointer(param.PrivateData))
		if err = check(result, errno); err != nil && !i.datagram {
			_ = i.failQP() // the accept's failure is the cause
		}
		return err
	})
}

func (i *id) Reject(privateData []byte) error {
	return i.answer(func(d *device) error {
		if err := checkData(privateData, i.dataLimits(d).reject); err != nil {
			return err
		}
		result, errno := C.rl_rdma_reject(i.c, dataPointer(privateData), C.uint8_t(len(privateData)))
		return check(result, errno)
	})
}

func (i *id) Establish() error {
	return i.useDevice(func(*device) error {
		if i.requested || i.datagram || i.qp.Load() != nil {
			return invalid("the id has no connect response to answer")
		}
		result, errno := C.rl_rdma_establish(i.c)
		return check(result, errno)
	})
}

func (i *id) NotifyEstablished() error {
	return i.use(func() error {
		if i.device() == nil || i.datagram {
			return nil
		}
		result, errno := C.rl_rdma_notify(i.c, C.int(provider.AsyncCommEstablished))
		if err := check(result, errno); !errors.Is(err, syscall.EISCONN) && !errors.Is(err, syscall.EINVAL) {
			return err
		}
		return nil
	})
}

// AwaitDelivery has nothing to wait for, since what has completed is with the kernel or the peer.
func (*id) AwaitDelivery() {}

func (i *id) Disconnect() error {
	return i.use(func() error {
		d := i.device()
		if d == nil {
			return errNoDevice
		}
		if !i.ownTerms().keepQP {
			if err := i.failQP(); err != nil {
				return d.unlessGone(err)
			}
		}
		result, errno := C.rl_rdma_disconnect(i.c)
		return d.unlessGone(check(result, errno))
	})
}
