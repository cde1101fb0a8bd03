package verbs

import (
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// poster turns work requests into a provider's batch.
type poster struct {
	pd *PD
	// One of these is set.
	toQP  provider.QP
	toSRQ provider.SRQ

	mu sync.Mutex
	// batch is made on first use: most QPs are posted to by a loop, which has its own.
	// It always has one list, for this queue.
	batch *provider.Batch
	// requests is the length of the list that is being posted.
	requests int
	// A poll writes the answer to a READ or an atomic only on a QP that signals all its sends.
	recvTargets, sendTargets *pollTargets
}

// closed lets go of the memory that the destroyed queues named. A later post fails, and must keep none.
func (p *poster) closed() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.recvTargets.close()
	p.sendTargets.close()
	p.recvTargets, p.sendTargets = nil, nil
}

// PostSend posts a list of requests in one call to the device, and returns how
// many of them, from the first, are now in the queue. If any is invalid, none
// is posted. A full queue gives [ErrQueueFull]. The requests, unlike the memory
// of their SGEs, can be reused as soon as it returns.
func (qp *QP) PostSend(requests ...SendWR) (posted int, err error) {
	posted, err = qp.postSends(requests)
	if err != nil {
		err = qp.postFailed("send", StateRTS, err)
	}
	return posted, err
}

// PostRecv posts receives, with the results that [QP.PostSend] has. Post them
// before the peer can send: on iWARP a message that finds none ends the connection.
func (qp *QP) PostRecv(requests ...RecvWR) (posted int, err error) {
	if qp.srq != nil {
		return 0, errs.Invalid("post receive to %s: it receives from an SRQ; post there", qp)
	}
	posted, err = qp.postRecvs(requests, qp.limits.RecvSGE)
	if err != nil {
		err = qp.postFailed("receive", StateInit, err)
	}
	return posted, err
}

func (qp *QP) postFailed(what string, needs QPState, err error) error {
	err = fmt.Errorf("post %s to %s: %w", what, qp, err)
	if errors.Is(err, ErrQueueFull) {
		return err
	}
	if attr, queryErr := qp.raw().Query(); queryErr == nil {
		switch state := QPState(attr.State); {
		case state < needs:
			return fmt.Errorf("%w; the QP is in %s, and takes a %s only from %s on", err, state, what, needs)
		case state > StateRTS:
			return fmt.Errorf("%w; the QP is in %s", err, state)
		}
	}
	return err
}

// begin empties the batch for so many requests. The caller holds the lock.
func (p *poster) begin(requests int) *provider.Batch {
	if p.batch == nil {
		p.batch = &provider.Batch{Lists: []provider.List{{QP: p.toQP, SRQ: p.toSRQ}}}
	}
	p.requests = requests
	b := p.batch
	b.SGEs = b.SGEs[:0]
	return b
}

func (p *poster) submit(recv bool, targets *pollTargets) (int, error) {
	if p.requests == 0 {
		return 0, nil
	}
	list := &p.batch.Lists[0]
	list.Recv, list.Count = recv, int32(p.requests)
	p.pd.device.raw().Post(p.batch)
	posted := int(list.Posted)
	if targets != nil {
		targets.count(posted)
	}
	if posted < p.requests && errors.Is(list.Err, syscall.ENOMEM) {
		return posted, ErrQueueFull
	}
	return posted, list.Err
}

func (p *poster) postRecvs(requests []RecvWR, maxSGE int) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	batch := p.begin(len(requests))
	batch.Recvs = batch.Recvs[:0]
	for i := range requests {
		first := len(batch.SGEs)
		if _, err := p.addSGEs("len(RecvWR.SGEs)", requests[i].SGEs, maxSGE, p.recvTargets); err != nil {
			return 0, fmt.Errorf("request %d: %w", i, err)
		}
		if len(batch.SGEs) == first {
			// Not every driver takes a receive without an SGE.
			batch.SGEs = append(batch.SGEs, provider.SGE{})
		}
		batch.Recvs = append(batch.Recvs, provider.RecvWR{
			ID: requests[i].ID, First: uint32(first), Count: uint32(len(batch.SGEs) - first),
		})
	}
	return p.submit(true, p.recvTargets)
}

// addSGEs leaves out empty elements, whose length some NICs read as 2 GiB.
func (p *poster) addSGEs(field string, sges []SGE, limit int, targets *pollTargets) (total int, err error) {
	if err := errs.Within(field, len(sges), 0, limit, "this queue"); err != nil {
		return 0, err
	}
	for i, s := range sges {
		if err := s.check(p.pd); err != nil {
			return 0, fmt.Errorf("SGE %d: %w", i, err)
		}
		if total += s.Length; int64(total) > maxMessage {
			return 0, &LimitError{Field: "the length", Value: int64(total), Limit: maxMessage, Of: "a work request"}
		}
		if s.Length == 0 {
			continue
		}
		sge := provider.SGE{Addr: s.MR.addr, LKey: s.MR.lkey}
		if targets != nil {
			if sge, err = targets.name(s.MR, p.requests); err != nil {
				return 0, fmt.Errorf("SGE %d: %w", i, err)
			}
		}
		sge.Addr, sge.Length = sge.Addr+uint64(s.Offset), uint32(s.Length)
		p.batch.SGEs = append(p.batch.SGEs, sge)
	}
	return total, nil
}

func (qp *QP) postSends(requests []SendWR) (int, error) {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	batch := qp.begin(len(requests))
	batch.Sends, batch.Inline = slices.Grow(batch.Sends[:0], len(requests))[:len(requests)], batch.Inline[:0]
	if qp.kind == UD {
		defer qp.forgetAHs()
	}
	for i := range requests {
		if err := qp.describeSend(&requests[i], &batch.Sends[i]); err != nil {
			return 0, fmt.Errorf("request %d: %w", i, err)
		}
	}
	return qp.submit(false, qp.sendTargets)
}

func (p *poster) forgetAHs() {
	clear(p.batch.AHs)
	p.batch.AHs = p.batch.AHs[:0]
}

func (qp *QP) describeSend(wr *SendWR, raw *provider.SendWR) error {
	// Every QP can post a plain SEND.
	if wr.Opcode != OpSend || wr.Flags&^allSendFlags != 0 {
		if err := qp.checkOperation(wr.Opcode, wr.Flags); err != nil {
			return err
		}
	}
	*raw = provider.SendWR{}
	raw.ID, raw.Opcode, raw.Flags = wr.ID, operations[wr.Opcode].raw, provider.SendFlags(wr.Flags)
	raw.Immediate, raw.RemoteAddr, raw.RemoteKey = wr.Immediate, wr.Remote.Addr, wr.Remote.Key
	length, err := qp.addPayload(wr, raw)
	switch {
	case err != nil:
	case qp.kind == UD:
		err = qp.addDestination(&wr.To, length, raw)
	case wr.Opcode == OpFetchAdd:
		raw.CompareAdd, err = wr.Add, checkAtomic(wr, length)
	case wr.Opcode == OpCompareSwap:
		raw.CompareAdd, raw.Swap, err = wr.Compare, wr.Swap, checkAtomic(wr, length)
	}
	return err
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
	return errs.Worded(errors.ErrUnsupported, "the peer does not support %s", op)
}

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
	if err := errs.Within("len(SendWR.Inline)", len(wr.Inline), 0, qp.limits.Inline, "this QP"); err != nil {
		return 0, err
	}
	raw.Flags |= provider.SendInline
	raw.First, raw.Count = uint32(len(batch.Inline)), uint32(len(wr.Inline))
	batch.Inline = append(batch.Inline, wr.Inline...)
	return len(wr.Inline), nil
}

func checkAtomic(wr *SendWR, length int) error {
	switch {
	case len(wr.SGEs) != 1 || length != 8:
		return errs.Invalid("%s needs one SGE of 8 bytes for its result", wr.Opcode)
	case wr.Remote.Addr%8 != 0:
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
		return errs.Within("SendWR.To.QP", int(to.QPNumber), 0, int(MulticastQP), "a datagram")
	case len(batch.AHs) > math.MaxUint16:
		return errs.Within("the number of datagrams", len(batch.AHs)+1, 0, math.MaxUint16+1, "one post")
	}
	// Soft-RoCE would report success for a datagram above the MTU, and send nothing.
	if err := errs.Within("the datagram's length", length, 0, qp.pd.device.mtus.get(to.AH.attr.Port), "the port's MTU"); err != nil {
		return err
	}
	raw.AH, raw.RemoteQP, raw.RemoteKey = uint16(len(batch.AHs)), to.QPNumber, to.QKey
	batch.AHs = append(batch.AHs, to.AH.inner)
	return nil
}
