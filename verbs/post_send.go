package verbs

import (
	"errors"
	"fmt"
	"math"
	"net"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// This file checks a QP's send requests, and translates them into the provider's form.

// atomicSize is the size of an atomic's operand, and the alignment that its address needs.
const atomicSize = 8

func (qp *QP) postSends(requests []SendWR) (int, error) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	batch := qp.begin(len(requests))
	batch.Sends = slices.Grow(batch.Sends[:0], len(requests))[:len(requests)]
	batch.Inline = batch.Inline[:0]
	if qp.kind == UD {
		defer qp.forgetAHs()
	}
	for i := range requests {
		if err := qp.translateSend(&requests[i], &batch.Sends[i]); err != nil {
			return 0, fmt.Errorf("request %d: %w", i, err)
		}
	}
	return qp.submit(sendQueue, qp.sendTargets)
}

// forgetAHs empties the batch's address handles, so that it does not keep them reachable.
func (p *poster) forgetAHs() {
	clear(p.batch.AHs)
	p.batch.AHs = p.batch.AHs[:0]
}

func (qp *QP) translateSend(wr *SendWR, raw *provider.SendWR) error {
	// Every QP can post a plain SEND, so that needs no check.
	if wr.Opcode != OpSend || wr.Flags&^allSendFlags != 0 {
		if err := qp.checkOperation(wr.Opcode, wr.Flags); err != nil {
			return err
		}
	}
	*raw = provider.SendWR{}
	raw.ID = wr.ID
	raw.Opcode = operations[wr.Opcode].raw
	raw.Flags = provider.SendFlags(wr.Flags)
	raw.Immediate = wr.Immediate
	raw.RemoteAddr = wr.Remote.Addr
	raw.RemoteKey = wr.Remote.Key
	length, err := qp.addPayload(wr, raw)
	if err != nil {
		return err
	}
	switch {
	case qp.kind == UD:
		return qp.addDestination(&wr.To, length, raw)
	case wr.Opcode == OpFetchAdd:
		raw.CompareAdd = wr.Add
		return checkAtomic(wr, length)
	case wr.Opcode == OpCompareSwap:
		raw.CompareAdd = wr.Compare
		raw.Swap = wr.Swap
		return checkAtomic(wr, length)
	}
	return nil
}

func (qp *QP) checkOperation(op Opcode, flags SendFlags) error {
	switch {
	case int(op) >= len(operations):
		return errs.Invalid("unknown operation %s", op)
	case flags&^allSendFlags != 0:
		return errs.Invalid("unknown flags %s", flags&^allSendFlags)
	case qp.kind == UD && operations[op].raw.NeedsConnection():
		return errs.Invalid("a UD QP can only SEND, not %s", op)
	}
	needs := Capabilities(operations[op].raw.Needs())
	if needs == 0 || qp.Capabilities().Has(needs) {
		return nil
	}
	if err := qp.pd.device.need(needs, op.String()); err != nil {
		return err
	}
	// The device has the capability and the QP lacks it, so the cause is the peer.
	return errs.Worded(errors.ErrUnsupported, "the peer does not support %s", op)
}

// addPayload appends the request's SGEs or inline bytes to the batch, and returns their length.
func (qp *QP) addPayload(wr *SendWR, raw *provider.SendWR) (length int, err error) {
	batch := qp.batch
	if len(wr.Inline) == 0 {
		limit := qp.limits.SendSGE
		if wr.Opcode == OpRead {
			limit = min(limit, max(qp.pd.device.info.MaxReadSGE, 1))
		}
		var targets *pollTargets
		if raw.Opcode.AwaitsAnswer() {
			targets = qp.sendTargets
		}
		raw.First = uint32(len(batch.SGEs))
		length, err = qp.addSGEs("len(SendWR.SGEs)", wr.SGEs, limit, targets)
		raw.Count = uint32(len(batch.SGEs)) - raw.First
		return length, err
	}
	switch {
	case len(wr.SGEs) > 0:
		return 0, errs.Invalid("it has both Inline and SGEs")
	case raw.Opcode.AwaitsAnswer():
		return 0, errs.Invalid("%s needs an SGE for its result, not Inline", wr.Opcode)
	}
	if err := within("len(SendWR.Inline)", len(wr.Inline), 0, qp.limits.Inline, "this QP"); err != nil {
		return 0, err
	}
	raw.Flags |= provider.SendInline
	raw.First = uint32(len(batch.Inline))
	raw.Count = uint32(len(wr.Inline))
	batch.Inline = append(batch.Inline, wr.Inline...)
	return len(wr.Inline), nil
}

func checkAtomic(wr *SendWR, length int) error {
	switch {
	case len(wr.SGEs) != 1 || length != atomicSize:
		return errs.Invalid("%s needs one SGE of 8 bytes for its result", wr.Opcode)
	case wr.Remote.Addr%atomicSize != 0:
		return errs.Invalid("%s needs a remote address that is a multiple of 8, not %#x", wr.Opcode, wr.Remote.Addr)
	}
	return nil
}

func (qp *QP) addDestination(to *Destination, length int, raw *provider.SendWR) error {
	batch := qp.batch
	switch {
	case to.AH == nil:
		return errs.Invalid("a datagram needs SendWR.To.AH")
	case to.AH.closed.Load():
		return errs.Worded(net.ErrClosed, "its AH is closed")
	case to.AH.pd != qp.pd:
		return errs.Invalid("its AH belongs to another PD")
	case to.QPNumber > MulticastQP:
		return within("SendWR.To.QP", int(to.QPNumber), 0, int(MulticastQP), "a datagram")
	case len(batch.AHs) > math.MaxUint16:
		return within("the number of datagrams", len(batch.AHs)+1, 0, math.MaxUint16+1, "one post")
	}
	// Soft-RoCE would report success for a datagram above the MTU, and send nothing.
	mtu := qp.pd.device.mtus.get(to.AH.attr.Port)
	if err := within("the datagram's length", length, 0, mtu, "the port's MTU"); err != nil {
		return err
	}
	raw.AH = uint16(len(batch.AHs))
	raw.RemoteQP = to.QPNumber
	raw.RemoteKey = to.QKey
	batch.AHs = append(batch.AHs, to.AH.inner)
	return nil
}
