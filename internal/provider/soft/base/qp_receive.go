//go:build linux

package base

import (
	"net"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

var (
	errUsesSRQ = errs.Invalid("the QP takes its receives from an SRQ")
	errInReset = errs.Invalid("a QP in RESET takes no receives")
)

// CheckCanReceive fails unless receives may be posted to the QP.
func (q *QP) CheckCanReceive() error {
	switch {
	case q.closed:
		return net.ErrClosed
	case q.srq != nil:
		return errUsesSRQ
	case q.Attr.State == provider.StateReset:
		return errInReset
	}
	return nil
}

// EnqueueReceives adds the receives of list to the QP's own queue, and counts them in list.Posted.
// CheckCanReceive must have succeeded first.
func (q *QP) EnqueueReceives(b *provider.Batch, list *provider.List) error {
	return q.receives.post(b, list)
}

// AvailableReceives counts the receives that the QP could take. If the QP's SRQ is empty, the
// transport's Advance is called once the SRQ has receives again.
func (q *QP) AvailableReceives() int {
	if q.srq != nil {
		return q.srq.available(q)
	}
	return q.receives.posted.Len()
}

// ExpectsRepost reports whether the QP's empty receive queue is likely to be refilled: its owner
// has yet to poll the last completion, or polled it less than grace ago.
func (q *QP) ExpectsRepost(grace time.Duration) bool {
	if q.srq == nil {
		return q.receives.expectsRepost(grace)
	}
	q.srq.mu.Lock()
	defer q.srq.mu.Unlock()
	return q.srq.queue.expectsRepost(grace)
}

// TakeReceive makes the next posted receive the current one, which is the one that the arriving
// message fills. It does nothing if there is a current one already. It reports false if there is no
// receive. If the QP's SRQ is empty, the transport's Advance is called once the SRQ has receives
// again.
func (q *QP) TakeReceive() bool {
	if q.receiving {
		return true
	}
	if q.srq != nil {
		q.receiving = q.srq.take(q, &q.current)
	} else {
		q.receiving = q.receives.take(&q.current)
	}
	return q.receiving
}

// HoldsReceive reports whether a message has taken a receive and not yet arrived whole. Any
// goroutine may call it.
func (q *QP) HoldsReceive() bool {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	return q.receiving
}

// CurrentReceive returns the buffers of the current receive, or nil if there is none.
func (q *QP) CurrentReceive() *memory.Buffers {
	if !q.receiving {
		return nil
	}
	return &q.current.buffers
}

// ReceiveDomain returns the domain in which the buffers of the QP's receives are registered.
func (q *QP) ReceiveDomain() *memory.Domain {
	if q.srq != nil {
		return &q.srq.domain.Memory
	}
	return &q.Domain.Memory
}

// FillReceive copies data into the current receive at offset, and returns the status for the
// receive's completion.
func (q *QP) FillReceive(offset uint64, data []byte) provider.Status {
	return q.current.buffers.Scatter(q.ReceiveDomain(), offset, data)
}

// CompleteReceive ends the current receive with c, whose ID and QPNumber it fills in.
func (q *QP) CompleteReceive(c *provider.Completion) {
	c.ID = q.current.wrID
	c.QPNumber = q.number
	q.receiving = false
	if !q.recvCQ.push(c, q.usedReceiveSlots(), 1) {
		q.overrun = true
	}
}

func (q *QP) usedReceiveSlots() *atomic.Int32 {
	if q.srq != nil {
		return q.srq.queue.usedSlots
	}
	return q.receives.usedSlots
}

// flushReceives ends the current receive, and all those on the QP's own queue.
func (q *QP) flushReceives() {
	flushed := &provider.Completion{Status: provider.StatusFlushed}
	if q.receiving {
		q.CompleteReceive(flushed)
	}
	for q.srq == nil && q.TakeReceive() {
		q.CompleteReceive(flushed)
	}
}
