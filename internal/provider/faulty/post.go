package faulty

import (
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// innerBatch is a copy of a caller's batch that names the inner QPs, SRQs and address handles. It
// leaves out the requests that the wrapper has refused.
type innerBatch struct {
	provider.Batch
	// origins has, for each of the lists, its index in the caller's batch.
	origins []int
}

var innerBatches = sync.Pool{New: func() any { return new(innerBatch) }}

func (d *device) Post(b *provider.Batch) {
	inner := innerBatches.Get().(*innerBatch)
	d.unwrap(b, inner)
	d.inner.Post(&inner.Batch)
	for i, origin := range inner.origins {
		result := &inner.Lists[i]
		b.Lists[origin].Posted = result.Posted
		if result.Err != nil {
			b.Lists[origin].Err = result.Err
		}
	}
	inner.recycle()
}

// unwrap fills inner from b. In each list of b it records why it refused a request, if it did.
func (d *device) unwrap(b *provider.Batch, inner *innerBatch) {
	inner.Sends = d.provider.withLosses(b)
	inner.Recvs = b.Recvs
	inner.SGEs = b.SGEs
	inner.Inline = b.Inline
	for _, address := range b.AHs {
		if wrapper, ok := address.(*ah); ok {
			address = wrapper.inner
		}
		inner.AHs = append(inner.AHs, address)
	}
	for i := range b.Lists {
		list := &b.Lists[i]
		innerList := provider.List{Recv: list.Recv, First: list.First}
		if q, ok := list.QP.(*qp); ok {
			innerList.QP = q.inner
		}
		if s, ok := list.SRQ.(*srq); ok {
			innerList.SRQ = s.inner
		}
		list.Posted = 0
		innerList.Count, list.Err = d.admit(b, list)
		if innerList.Count > 0 {
			inner.Lists = append(inner.Lists, innerList)
			inner.origins = append(inner.origins, i)
		}
	}
}

func (b *innerBatch) recycle() {
	// These slices belong to the caller's batch, so Reset must not keep them for the next use.
	b.Sends = nil
	b.Recvs = nil
	b.SGEs = nil
	b.Inline = nil
	b.origins = b.origins[:0]
	b.Reset()
	innerBatches.Put(b)
}

// admit returns how many of a list's requests the device takes. If it takes fewer than list.Count,
// the error says why it refuses the next request.
func (d *device) admit(b *provider.Batch, list *provider.List) (int32, error) {
	call := PostSend
	if list.Recv {
		call = PostRecv
	}
	if err := d.check(call); err != nil {
		return 0, err
	}
	q, _ := list.QP.(*qp)
	for n := range list.Count {
		at := int(list.First + n)
		switch {
		case list.Recv && at < len(b.Recvs):
			if int(b.Recvs[at].Count) > d.info.MaxSGE {
				return n, syscall.EINVAL
			}
		case !list.Recv && at < len(b.Sends) && q != nil:
			if err := q.admit(&b.Sends[at]); err != nil {
				return n, err
			}
		}
	}
	return list.Count, nil
}

// admit checks a send against the limits and capabilities that the Config leaves the QP.
func (q *qp) admit(wr *provider.SendWR) error {
	limit := q.limits.SendSGE
	if wr.Flags&provider.SendInline != 0 {
		limit = q.limits.Inline
	}
	if int(wr.Count) > limit || !wr.Opcode.IsKnown() {
		return syscall.EINVAL
	}
	return q.device.require(wr.Opcode.Needs())
}
