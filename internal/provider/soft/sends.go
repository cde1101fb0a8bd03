//go:build linux

package soft

import (
	"errors"
	"fmt"
	"net"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const atomicSize = 8

// send is a request on a send queue.
type send struct {
	provider.SendWR
	// status is set when the request is found to be at fault.
	status provider.Status
	// answered says that a READ or an atomic has its whole response.
	answered bool
	ah       *ah
	// An inline request has only the size here, and its bytes in the QP's spool.
	buffers
}

func (w *send) inline() bool { return w.Flags&provider.SendInline != 0 }

func (w *send) awaitsResponse() bool { return w.Opcode.AwaitsAnswer() && !w.answered }

// completedAs says how each opcode completes.
var completedAs = [...]provider.CompletionOpcode{
	provider.OpWrite:          provider.CompletedWrite,
	provider.OpWriteImmediate: provider.CompletedWrite,
	provider.OpSend:           provider.CompletedSend,
	provider.OpSendImmediate:  provider.CompletedSend,
	provider.OpSendInvalidate: provider.CompletedSend,
	provider.OpRead:           provider.CompletedRead,
	provider.OpCompareSwap:    provider.CompletedCompareSwap,
	provider.OpFetchAdd:       provider.CompletedFetchAdd,
}

func (q *qp) postSends(b *provider.Batch, list *provider.List) (err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.closed:
		return net.ErrClosed
	case q.attr.State < provider.StateRTS:
		return invalid("the QP cannot send before it is in RTS")
	case q.attr.State == provider.StateRTS && q.stream == nil && q.ud == nil:
		return invalid("the QP is not connected")
	}
	for ; list.Posted < list.Count; list.Posted++ {
		if err = q.enqueue(b, &b.Sends[list.First+list.Posted]); err != nil {
			break
		}
	}
	q.advance()
	return err
}

func (q *qp) enqueue(b *provider.Batch, wr *provider.SendWR) error {
	if err := q.checkSend(b, wr); err != nil {
		return err
	}
	var path *ah
	if q.ud != nil {
		var err error
		if path, err = q.pathOf(b, wr); err != nil {
			return err
		}
	}
	if int(q.sendSlots.Load()) >= q.limits.SendDepth {
		return errQueueFull
	}
	q.sendSlots.Add(1)
	w := q.sends.Add()
	w.SendWR, w.ah = *wr, path
	if w.inline() {
		w.size = uint64(wr.Count)
		q.inline.add(b.Inline[wr.First:][:wr.Count])
		return nil
	}
	for _, sge := range b.SGEs[wr.First:][:wr.Count] {
		w.add(sge)
	}
	return nil
}

func (q *qp) checkSend(b *provider.Batch, wr *provider.SendWR) error {
	inline, end := wr.Flags&provider.SendInline != 0, int(wr.First)+int(wr.Count)
	switch {
	case !wr.Opcode.IsKnown():
		return invalid("unknown opcode %d", wr.Opcode)
	case !q.Capabilities().Has(wr.Opcode.Needs()):
		return fmt.Errorf("atomics and immediate data need the soft provider at both ends, and the peer is another iWARP stack: %w", errors.ErrUnsupported)
	case inline && end > len(b.Inline), !inline && end > len(b.SGEs):
		return invalid("the request's data lies outside its batch")
	case inline && wr.Opcode.AwaitsAnswer():
		return invalid("a READ or an atomic cannot be inline")
	case inline && int(wr.Count) > q.limits.Inline:
		return invalid("%d bytes are inline, and the QP allows %d", wr.Count, q.limits.Inline)
	case !inline && int(wr.Count) > q.limits.SendSGE:
		return invalid("the request has %d buffers, and the QP allows %d", wr.Count, q.limits.SendSGE)
	case wr.Opcode.AwaitsAnswer() && q.stream != nil && q.attr.InitiatorDepth == 0:
		return invalid("READs and atomics need an initiator depth, and the connection agreed on 0")
	case wr.Opcode.IsAtomic() && (wr.Count != 1 || b.SGEs[wr.First].Length != atomicSize || wr.RemoteAddr%atomicSize != 0):
		return invalid("an atomic needs one buffer of 8 bytes, and a remote address that is a multiple of 8")
	}
	return nil
}

// vet finds what a NIC would on fetching w.
func (q *qp) vet(w *send, maxSize uint64) provider.Status {
	var need provider.Access
	if w.Opcode.AwaitsAnswer() {
		need = provider.AccessLocalWrite
	}
	switch {
	case w.size > maxSize:
		return provider.StatusLocalLength
	case !w.allowed(q.pd, need):
		return provider.StatusLocalProtection
	}
	return provider.StatusSuccess
}

// completeSend ends the oldest request. An unsignalled one keeps its slot until a later completion is polled.
func (q *qp) completeSend(result provider.Status) {
	w := q.sends.At(0)
	q.unsignalled++
	if result != provider.StatusSuccess || q.signalAll || w.Flags&provider.SendSignaled != 0 {
		c := provider.Completion{ID: w.ID, Status: result, QPNumber: q.number}
		if result == provider.StatusSuccess {
			c.Opcode, c.Length = completedAs[w.Opcode], uint32(w.size)
		}
		if !q.sendCQ.push(entry{c, q.sendSlots, q.unsignalled}) {
			q.overrun = true
		}
		q.unsignalled = 0
	}
	q.sends.Drop()
}

func (q *qp) flushSends() {
	for q.sends.Len() > 0 {
		result := q.sends.At(0).status
		if result == provider.StatusSuccess {
			result = provider.StatusFlushed
		}
		q.completeSend(result)
	}
	q.inline.clear()
}
