//go:build linux

package soft

import (
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/ud"
)

// Post hands each of b's lists, which is a run of requests for one queue, to that queue, and fills
// in the list's result. Sends are written to their sockets before it returns, as far as the sockets
// have room.
func (d *Device) Post(b *provider.Batch) {
	for i := range b.Lists {
		list := &b.Lists[i]
		list.Posted = 0
		list.Err = d.postList(b, list)
	}
}

// postList asserts the concrete types, so that a post costs no call through an interface.
func (d *Device) postList(b *provider.Batch, list *provider.List) error {
	available := len(b.Sends)
	if list.Recv {
		available = len(b.Recvs)
	}
	if list.First < 0 || list.Count < 0 || int(list.First)+int(list.Count) > available {
		return errs.Invalid("the list lies outside its batch")
	}
	if srq, ok := list.SRQ.(*base.SRQ); ok && list.Recv {
		return srq.Post(b, list)
	}
	if q, ok := list.QP.(*rc.QP); ok && q.Device == &d.base {
		if list.Recv {
			return q.PostReceives(b, list)
		}
		return q.PostSends(b, list)
	}
	if q, ok := list.QP.(*ud.QP); ok && q.Device == &d.base {
		if list.Recv {
			return q.PostReceives(b, list)
		}
		return q.PostSends(b, list)
	}
	return errs.Invalid("the list names no queue of soft0")
}
