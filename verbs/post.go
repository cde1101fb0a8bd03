package verbs

import (
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// poster checks the work requests for one QP or SRQ, builds a provider's batch from them, and posts
// it.
type poster struct {
	pd *PD
	// Exactly one of toQP and toSRQ is set.
	toQP  provider.QP
	toSRQ provider.SRQ

	mu sync.Mutex
	// batch is made on first use, because most QPs are posted to by an event loop, which has a
	// batch of its own. This batch always has exactly one list.
	batch *provider.Batch
	// requests is the length of the list that is being posted.
	requests int
	// The targets keep alive the memory that a poll may write to, and are nil on most devices. Only
	// a QP that signals all its sends has sendTargets, because only there does a poll write the
	// answer to a READ or an atomic.
	recvTargets, sendTargets *pollTargets
}

// releaseTargets releases the memory that the queues held, once they are destroyed. It drops the
// targets too, so that a later post, which will fail, holds no memory.
func (p *poster) releaseTargets() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.recvTargets.close()
	p.sendTargets.close()
	p.recvTargets = nil
	p.sendTargets = nil
}

// PostSend posts a list of requests in one call to the device. It returns how many of them, counted
// from the first, are now in the queue. If any request is invalid, none is posted. A full queue
// gives [ErrQueueFull].
//
// The requests can be reused as soon as PostSend returns. The memory of their SGEs belongs to the
// device until they complete.
func (qp *QP) PostSend(requests ...SendWR) (posted int, err error) {
	posted, err = qp.postSends(requests)
	if err != nil {
		err = qp.postFailed("send", StateRTS, err)
	}
	return posted, err
}

// PostRecv posts a list of receives, and returns how many of them, counted from the first, are now
// in the queue. If any is invalid, none is posted. A full queue gives [ErrQueueFull].
//
// Post receives before the peer can send. On iWARP a message that finds no receive ends the
// connection.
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

// postFailed words the error of a post, and adds the QP's state if that may be the cause. needs is
// the first state in which a QP takes such a request.
func (qp *QP) postFailed(what string, needs QPState, err error) error {
	err = fmt.Errorf("post %s to %s: %w", what, qp, err)
	if errors.Is(err, ErrQueueFull) {
		return err
	}
	attr, queryErr := qp.raw().Query()
	if queryErr != nil {
		return err
	}
	state := QPState(attr.State)
	switch {
	case state < needs:
		return fmt.Errorf("%w; the QP is in %s, and takes a %s only from %s on", err, state, what, needs)
	case state > StateRTS:
		return fmt.Errorf("%w; the QP is in %s", err, state)
	}
	return err
}

// begin prepares the batch for a list of the given length. The caller holds p.mu.
func (p *poster) begin(requests int) *provider.Batch {
	if p.batch == nil {
		p.batch = &provider.Batch{Lists: []provider.List{{QP: p.toQP, SRQ: p.toSRQ}}}
	}
	p.requests = requests
	b := p.batch
	b.SGEs = b.SGEs[:0]
	return b
}

// queueKind says whether a list goes to a send queue or to a receive queue.
type queueKind bool

const (
	sendQueue queueKind = false
	recvQueue queueKind = true
)

// submit posts the list that has been built, and returns how many requests the queue took.
func (p *poster) submit(to queueKind, targets *pollTargets) (int, error) {
	if p.requests == 0 {
		return 0, nil
	}
	list := &p.batch.Lists[0]
	list.Recv = to == recvQueue
	list.Count = int32(p.requests)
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
	return p.submit(recvQueue, p.recvTargets)
}

// addSGEs checks a request's SGEs, appends them to the batch and returns their total length. It
// leaves out empty elements, because some NICs read a length of 0 as 2 GiB.
func (p *poster) addSGEs(field string, sges []SGE, limit int, targets *pollTargets) (total int, err error) {
	if err := within(field, len(sges), 0, limit, "this queue"); err != nil {
		return 0, err
	}
	for i, s := range sges {
		if err := s.check(p.pd); err != nil {
			return 0, fmt.Errorf("SGE %d: %w", i, err)
		}
		total += s.Length
		if int64(total) > maxMessage {
			return 0, &LimitError{Field: "the length", Value: int64(total), Limit: maxMessage, Of: "a work request"}
		}
		if s.Length == 0 {
			continue
		}
		sge := provider.SGE{Addr: s.MR.addr, LKey: s.MR.lkey}
		if targets != nil {
			if sge, err = targets.hold(s.MR, p.requests); err != nil {
				return 0, fmt.Errorf("SGE %d: %w", i, err)
			}
		}
		sge.Addr += uint64(s.Offset)
		sge.Length = uint32(s.Length)
		p.batch.SGEs = append(p.batch.SGEs, sge)
	}
	return total, nil
}
