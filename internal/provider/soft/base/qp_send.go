//go:build linux

package base

import (
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

// AtomicSize is the size and the alignment of the word on which an atomic works.
const AtomicSize = 8

// Send is a request on a send queue.
type Send struct {
	provider.SendWR
	// Status is StatusSuccess until the request is found to be the cause of an error.
	Status provider.Status
	// Answered means that a READ or an atomic has got its whole response.
	Answered bool
	// Path is a datagram's address handle.
	Path *AH
	// Buffers is the request's memory. For an inline request only its Size is set, and the bytes
	// are in the QP's Inline.
	Buffers memory.Buffers
}

// IsInline reports whether the request's bytes were copied when it was posted.
func (w *Send) IsInline() bool { return w.Flags&provider.SendInline != 0 }

// MovesBlocks reports whether the request has a list of the peer's blocks, which is in the QP's
// Inline.
func (w *Send) MovesBlocks() bool { return w.Flags&provider.SendBlocks != 0 }

// AwaitsResponse reports whether the request is a READ or an atomic that is not yet answered.
func (w *Send) AwaitsResponse() bool { return w.Opcode.AwaitsAnswer() && !w.Answered }

// completionOpcodes gives the opcode of each request's completion.
var completionOpcodes = [...]provider.CompletionOpcode{
	provider.OpWrite:          provider.CompletedWrite,
	provider.OpWriteImmediate: provider.CompletedWrite,
	provider.OpSend:           provider.CompletedSend,
	provider.OpSendImmediate:  provider.CompletedSend,
	provider.OpSendInvalidate: provider.CompletedSend,
	provider.OpRead:           provider.CompletedRead,
	provider.OpCompareSwap:    provider.CompletedCompareSwap,
	provider.OpFetchAdd:       provider.CompletedFetchAdd,
}

var (
	errNotInRTS    = errs.Invalid("the QP cannot send before it is in RTS")
	errForeignPeer = fmt.Errorf(
		"atomics and immediate data need the soft provider at both ends, and the peer is another iWARP stack: %w",
		errors.ErrUnsupported)
)

// CheckCanSend fails unless the QP's state lets it take send requests.
func (q *QP) CheckCanSend() error {
	switch {
	case q.closed:
		return net.ErrClosed
	case q.Attr.State < provider.StateRTS:
		return errNotInRTS
	}
	return nil
}

// CheckSend fails if wr, a request of b, is malformed or exceeds the QP's limits.
func (q *QP) CheckSend(b *provider.Batch, wr *provider.SendWR) error {
	inline := wr.Flags&provider.SendInline != 0
	end := int(wr.First) + int(wr.Count)
	switch {
	case !wr.Opcode.IsKnown():
		return errs.Invalid("unknown opcode %d", wr.Opcode)
	case !q.Capabilities().Has(wr.Opcode.Needs()):
		return errForeignPeer
	case inline && end > len(b.Inline), !inline && end > len(b.SGEs):
		return errs.Invalid("the request's data lies outside its batch")
	case wr.Flags&provider.SendBlocks != 0:
		return checkBlocks(b, wr)
	case inline && wr.Opcode.AwaitsAnswer():
		return errs.Invalid("a READ or an atomic cannot be inline")
	case inline && int(wr.Count) > q.limits.Inline:
		return errs.Invalid("%d bytes are inline, and the QP allows %d", wr.Count, q.limits.Inline)
	case !inline && int(wr.Count) > q.limits.SendSGE:
		return errs.Invalid("the request has %d buffers, and the QP allows %d", wr.Count, q.limits.SendSGE)
	case wr.Opcode.IsAtomic() && !namesOneWord(b, wr):
		return errs.Invalid("an atomic needs one buffer of 8 bytes, and a remote address that is a multiple of 8")
	}
	return nil
}

// checkBlocks fails if wr, a request with SendBlocks, is malformed.
func checkBlocks(b *provider.Batch, wr *provider.SendWR) error {
	isTransfer := wr.Opcode == provider.OpRead || wr.Opcode == provider.OpWrite
	if !isTransfer || wr.Flags&provider.SendInline != 0 || wr.Count < 2 || wr.Count-1 > provider.MaxBlocks {
		return errs.Invalid("only a READ or a WRITE moves blocks, with a buffer and 1 to %d blocks", provider.MaxBlocks)
	}
	sges := b.SGEs[wr.First:][:wr.Count]
	var size uint64
	for _, block := range sges[1:] {
		size += uint64(block.Length)
	}
	if size != uint64(sges[0].Length) || size > provider.MaxBlockBytes {
		return errs.Invalid("the blocks must fill their buffer, which has at most %d bytes", provider.MaxBlockBytes)
	}
	return nil
}

func namesOneWord(b *provider.Batch, wr *provider.SendWR) bool {
	return wr.Count == 1 && b.SGEs[wr.First].Length == AtomicSize && wr.RemoteAddr%AtomicSize == 0
}

// EnqueueSend adds a request that has passed CheckSend, unless the queue is full. It keeps nothing
// that points into b. The path is nil on an RC QP.
func (q *QP) EnqueueSend(b *provider.Batch, wr *provider.SendWR, path *AH) error {
	if int(q.usedSendSlots.Load()) >= q.limits.SendDepth {
		return errQueueFull
	}
	q.usedSendSlots.Add(1)
	w := q.Sends.Add()
	w.SendWR = *wr
	w.Path = path
	if w.IsInline() {
		w.Buffers.Size = uint64(wr.Count)
		q.Inline.Add(b.Inline[wr.First:][:wr.Count])
		return nil
	}
	sges := b.SGEs[wr.First:][:wr.Count]
	if w.MovesBlocks() {
		blocks := sges[1:]
		iwarp.BlockList(q.Inline.Extend(iwarp.BlockListSize(len(blocks)))).Encode(blocks)
		sges = sges[:1]
	}
	for _, sge := range sges {
		w.Buffers.Add(sge)
	}
	return nil
}

// CheckBuffers checks a request's length, keys and rights, as a NIC does when it starts on the
// request. It returns the status for the request's completion.
func (q *QP) CheckBuffers(w *Send, maxSize uint64) provider.Status {
	var need provider.Access
	if w.Opcode.AwaitsAnswer() {
		need = provider.AccessLocalWrite
	}
	switch {
	case w.Buffers.Size > maxSize:
		return provider.StatusLocalLength
	case !w.Buffers.Allowed(&q.Domain.Memory, need):
		return provider.StatusLocalProtection
	}
	return provider.StatusSuccess
}

// CompleteSend ends the oldest send request. An unsignalled request that succeeds gets no
// completion, and keeps its slot until a later completion is polled.
func (q *QP) CompleteSend(status provider.Status) {
	w := q.Sends.At(0)
	q.unsignalled++
	signalled := q.signalAll || w.Flags&provider.SendSignaled != 0
	if signalled || status != provider.StatusSuccess {
		c := provider.Completion{ID: w.ID, Status: status, QPNumber: q.number}
		if status == provider.StatusSuccess {
			c.Opcode = completionOpcodes[w.Opcode]
			c.Length = uint32(w.Buffers.Size)
		}
		if !q.sendCQ.push(&c, q.usedSendSlots, q.unsignalled) {
			q.overrun = true
		}
		q.unsignalled = 0
	}
	q.Sends.Drop()
}

// RefuseSend ends the oldest send request, which the host would not send for the reason in errno.
// The QP stays in its state.
func (q *QP) RefuseSend(errno syscall.Errno) {
	c := provider.Completion{
		ID:          q.Sends.At(0).ID,
		Status:      provider.StatusRefusedByHost,
		VendorError: uint32(errno),
		QPNumber:    q.number,
	}
	if !q.sendCQ.push(&c, q.usedSendSlots, q.unsignalled+1) {
		q.overrun = true
	}
	q.unsignalled = 0
	q.Sends.Drop()
}

// FlushSends ends all send requests. A request whose Status is an error completes with that status,
// and the others with StatusFlushed.
func (q *QP) FlushSends() {
	for q.Sends.Len() > 0 {
		status := q.Sends.At(0).Status
		if status == provider.StatusSuccess {
			status = provider.StatusFlushed
		}
		q.CompleteSend(status)
	}
	q.Inline.Clear()
}
