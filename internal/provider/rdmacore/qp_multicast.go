//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"encoding/binary"
	"errors"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// group is a multicast group as the device knows it.
type group struct {
	gid provider.GID
	lid uint16
}

func (q *qp) AttachMulticast(gid provider.GID, lid uint16) error {
	return q.use(func() error {
		if err := q.device.require(provider.CapMulticast, "multicast"); err != nil {
			return err
		}
		q.groupsMu.Lock()
		defer q.groupsMu.Unlock()
		g := group{gid: gid, lid: lid}
		if err := q.attach(g); err != nil {
			return err
		}
		if q.groups == nil {
			q.groups = map[group]struct{}{}
		}
		q.groups[g] = struct{}{}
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
		g := group{gid: gid, lid: lid}
		if _, attached := q.groups[g]; !attached {
			return errs.Invalid("the QP was not attached to that group")
		}
		delete(q.groups, g)
		return q.detach(g)
	})
}

// alignedGID returns a copy of the GID that has the 8-byte alignment that C expects.
func (g group) alignedGID() *C.uint64_t {
	words := [2]C.uint64_t{
		C.uint64_t(binary.NativeEndian.Uint64(g.gid[:8])),
		C.uint64_t(binary.NativeEndian.Uint64(g.gid[8:])),
	}
	return &words[0]
}

// attachMu keeps attaches and detaches from running at the same time. When they did, Soft-RoCE was
// seen to leave a QP that could not be destroyed. The likely cause is a group that is freed during
// the attach.
var attachMu sync.Mutex

func (q *qp) attach(g group) error {
	attachMu.Lock()
	defer attachMu.Unlock()
	return checkResult(C.rl_ibv_attach_mcast(q.raw, g.alignedGID(), C.uint16_t(g.lid)))
}

func (q *qp) detach(g group) error {
	attachMu.Lock()
	defer attachMu.Unlock()
	err := checkResult(C.rl_ibv_detach_mcast(q.raw, g.alignedGID(), C.uint16_t(g.lid)))
	if errors.Is(err, syscall.EINVAL) {
		// The kernel does not count attachments. If a QP was attached twice, the first detach has
		// ended both attachments, and the second finds none.
		return nil
	}
	return q.device.ignoreIfRemoved(err)
}
