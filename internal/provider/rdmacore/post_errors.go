//go:build cgo && linux

package rdmacore

import (
	"fmt"
	"net"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

var (
	errListRange  = errs.Invalid("the list reaches outside its batch")
	errUsesSRQ    = errs.Invalid("the QP receives through its SRQ")
	errNoCapacity = fmt.Errorf("the queue was created with depth 0: %w", syscall.ENOMEM)
	errOpcode     = fmt.Errorf("the device lacks this operation: %w", syscall.EOPNOTSUPP)
)

// Refusal returns the error for a request that has an Errno. Only an EINVAL for a request that was
// not queued has several possible causes.
func (d *device) Refusal(b *provider.Batch, index int, list provider.List) error {
	chaining := chainingOf(b, index, &list)
	if errno := syscall.Errno(chaining.Errno); errno != syscall.EINVAL || chaining.Taken {
		return explainDenial(errno)
	}
	return d.whyInvalid(b, &list, index, chaining.FromDriver)
}

// whyInvalid tells apart the causes that C reports as EINVAL. The refused request is at the given
// index of the batch, and was meant for the list's queue.
func (d *device) whyInvalid(b *provider.Batch, list *provider.List, index int, fromDriver bool) error {
	if !list.Recv {
		wr := &b.Sends[index]
		if wr.Opcode.IsKnown() && !d.supports(wr.Opcode) {
			return errOpcode
		}
		if list.QP.(*qp).kind == provider.UD && int(wr.AH) < len(b.AHs) {
			if a, ok := b.AHs[wr.AH].(*ah); ok && a.closed.Load() {
				return net.ErrClosed
			}
		}
	}
	if fromDriver && d.postedLate(b, list, index) {
		return syscall.ENOTCONN
	}
	return syscall.EINVAL
}

// postedLate reports whether a driver's EINVAL means that the connection has ended. That is so if
// the device has QuirkLatePostIsInvalid, and the refused request is within its QP's limits.
func (d *device) postedLate(b *provider.Batch, list *provider.List, index int) bool {
	q, ok := list.QP.(*qp)
	if !ok || !d.quirks.Has(provider.QuirkLatePostIsInvalid) {
		return false
	}
	if list.Recv {
		return list.SRQ == nil && int(b.Recvs[index].Count) <= q.limits.RecvSGE
	}
	wr := &b.Sends[index]
	switch {
	case wr.Flags&provider.SendInline != 0:
		return int(wr.Count) <= q.limits.Inline
	case wr.Opcode == provider.OpRead:
		return int(wr.Count) <= d.info.MaxReadSGE
	default:
		return int(wr.Count) <= q.limits.SendSGE
	}
}
