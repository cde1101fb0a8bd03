//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"
	"errors"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// dataLimits is how many bytes of private data each message of the handshake can carry.
type dataLimits struct{ connect, accept, reject int }

func (i *id) dataLimits(d *device) dataLimits {
	switch {
	case d.info.Transport == provider.TransportIWARP:
		// The length field allows 255 bytes, and MPA revision 2 uses four of them.
		return dataLimits{connect: 251, accept: 251, reject: 251}
	case i.datagram:
		return dataLimits{connect: 180, accept: 136, reject: 136}
	default:
		return dataLimits{connect: 56, accept: 196, reject: 148}
	}
}

// dataPointer returns a pointer to a copy of data. Given the caller's own bytes, cgo's pointer
// check would inspect the whole object that they are part of.
func dataPointer(data []byte) unsafe.Pointer {
	return unsafe.Pointer(unsafe.SliceData(append([]byte(nil), data...)))
}

func (i *id) toConnParam(d *device, param provider.ConnParam, dataLimit int) (C.struct_rdma_conn_param, error) {
	if q := i.qp.Load(); q != nil {
		param.QP = q.number
		param.SRQ = q.hasSRQ
	}
	checkDepth := func(what string, value uint8, most int) error {
		if i.datagram || value == asManyAsPossible {
			return nil
		}
		return errs.Within(what, int(value), 0, most, d.info.Name)
	}
	err := cmp.Or(
		errs.Within("the length of the private data", len(param.PrivateData), 0, dataLimit, d.info.Name),
		checkDepth("the number of responder resources", param.ResponderResources, d.info.MaxResponderResources),
		checkDepth("the initiator depth", param.InitiatorDepth, d.info.MaxInitiatorDepth),
	)
	return C.struct_rdma_conn_param{
		private_data_len:    C.uint8_t(len(param.PrivateData)),
		responder_resources: C.uint8_t(param.ResponderResources),
		initiator_depth:     C.uint8_t(param.InitiatorDepth),
		retry_count:         C.uint8_t(param.RetryCount),
		rnr_retry_count:     C.uint8_t(param.RNRRetryCount),
		srq:                 cBool(param.SRQ),
		qp_num:              C.uint32_t(param.QP),
	}, err
}

// recordIWARPQP sets i.iwarpQP after a connect or an accept. The caller holds i.mu.
func (i *id) recordIWARPQP(d *device, param provider.ConnParam) {
	if d.info.Transport != provider.TransportIWARP {
		return
	}
	i.iwarpQP = i.qp.Load()
	if i.iwarpQP == nil {
		i.iwarpQP = d.findQP(param.QP)
	}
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
		i.recordSettings(d, param)
		result, errno := C.rl_connect(i.raw, to, dataPointer(param.PrivateData))
		if result == 0 {
			i.recordIWARPQP(d, param)
		}
		return checkErrno(result, errno)
	})
}

// answer runs a call that replies to a connect request. It fails on an id that did not come with
// such a request.
func (i *id) answer(call func(*device) error) error {
	return i.useDevice(func(d *device) error {
		if !i.fromRequest {
			return errs.Invalid("the id has no connect request to answer")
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
		i.recordSettings(d, param)
		if i.drivesQP() {
			if err := i.readyQP(param.PrivateData); err != nil {
				return err
			}
		}
		result, errno := C.rl_accept(i.raw, to, dataPointer(param.PrivateData))
		if result == 0 {
			i.recordIWARPQP(d, param)
		}
		err = checkErrno(result, errno)
		if err != nil && !i.datagram {
			_ = i.failQP() // The accept's error is the one to report.
		}
		return err
	})
}

func (i *id) Reject(privateData []byte) error {
	return i.answer(func(d *device) error {
		limit := i.dataLimits(d).reject
		if err := errs.Within("the length of the private data", len(privateData), 0, limit, d.info.Name); err != nil {
			return err
		}
		result, errno := C.rl_rdma_reject(i.raw, dataPointer(privateData), C.uint8_t(len(privateData)))
		return checkErrno(result, errno)
	})
}

func (i *id) Establish() error {
	return i.useDevice(func(*device) error {
		if i.fromRequest || i.datagram || i.qp.Load() != nil {
			return errs.Invalid("the id has no connect response to answer")
		}
		result, errno := C.rl_rdma_establish(i.raw)
		return checkErrno(result, errno)
	})
}

func (i *id) NotifyEstablished() error {
	return i.use(func() error {
		if i.device() == nil || i.datagram {
			return nil
		}
		result, errno := C.rl_rdma_notify(i.raw, C.int(provider.AsyncCommEstablished))
		err := checkErrno(result, errno)
		if errors.Is(err, syscall.EISCONN) || errors.Is(err, syscall.EINVAL) {
			return nil // There was nothing to do.
		}
		return err
	})
}

// AwaitDelivery returns at once, because a send that has completed is already with the kernel or
// the peer.
func (*id) AwaitDelivery() {}

func (i *id) Disconnect() error {
	return i.use(func() error {
		d := i.device()
		if d == nil {
			return errNoDevice
		}
		if !i.ownSettings().keepQP {
			if err := i.failQP(); err != nil {
				return d.ignoreIfRemoved(err)
			}
		}
		if q := i.iwarpQP; q != nil {
			q.destroyMu.Lock()
			defer q.destroyMu.Unlock()
		}
		result, errno := C.rl_rdma_disconnect(i.raw)
		return d.ignoreIfRemoved(checkErrno(result, errno))
	})
}
