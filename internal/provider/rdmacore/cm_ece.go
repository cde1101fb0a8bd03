//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"errors"
	"fmt"
	"syscall"
)

// Enhanced connection establishment (ECE) lets two NICs of one vendor agree on options, such as
// selective repeat. The dialler offers the options of its QP, the acceptor's driver keeps the
// options that it supports too, and the dialler takes that answer. A driver applies new options at
// the QP's next change of state. librdmacm does all this only for a QP from rdma_create_qp, which
// this package does not use.

// queryECE returns the QP's options, or the zero value if the libraries or the driver have no ECE.
func (q *qp) queryECE() (C.struct_ibv_ece, error) {
	var own C.struct_ibv_ece
	if q.device.lacksECE.Load() || !bool(C.rl_has_ece()) {
		return own, nil
	}
	err := checkResult(C.rl_ibv_query_ece(q.raw, &own))
	if errors.Is(err, syscall.EOPNOTSUPP) {
		q.device.lacksECE.Store(true)
	}
	return own, eceFailure(err)
}

// takeECE gives q the options that came with the peer's request or acceptance.
func (i *id) takeECE(q *qp) error {
	own, err := q.queryECE()
	if err != nil || own.vendor_id == 0 {
		return err
	}
	var peers C.struct_ibv_ece
	result, errno := C.rl_rdma_get_remote_ece(i.raw, &peers)
	if err := checkErrno(result, errno); err != nil {
		return eceFailure(err)
	}
	if peers.vendor_id != own.vendor_id {
		// The peer's options are another vendor's, or absent, so the QP gets none.
		peers = C.struct_ibv_ece{vendor_id: own.vendor_id}
	}
	q.changedSinceInit.Store(true)
	return eceFailure(checkResult(C.rl_ibv_set_ece(q.raw, &peers)))
}

// offerECE makes q's options go out with this side's request or acceptance.
func (i *id) offerECE(q *qp) error {
	own, err := q.queryECE()
	if err != nil || own.vendor_id == 0 {
		return err
	}
	result, errno := C.rl_rdma_set_local_ece(i.raw, &own)
	return eceFailure(checkErrno(result, errno))
}

// eceFailure words an error of the negotiation. The lack of ECE is not a failure.
func eceFailure(err error) error {
	if err == nil || errors.Is(err, syscall.EOPNOTSUPP) {
		return nil
	}
	return fmt.Errorf("negotiate ECE options: %w", err)
}
