package verbs

import (
	"cmp"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	// Depth is the smallest number of receives that the queue must hold. Zero means 16.
	Depth int
	// SGE is how many SGEs one receive may have. Zero means 1.
	SGE int
}

type srqHandle = handle.Of[provider.SRQ]

// SRQ is a receive queue that many QPs share. A receive completes on the CQ of the QP that took it.
// When a QP fails, the receives that are still in the SRQ are not flushed.
type SRQ struct {
	srqHandle
	poster
	maxSGE int
	// firstCQ is the receive CQ of the first QP that used the SRQ. The poster's lock guards it.
	firstCQ *CQ
}

// NewSRQ makes a shared receive queue.
func (pd *PD) NewSRQ(config SRQConfig) (*SRQ, error) {
	d := pd.device
	depth := cmp.Or(config.Depth, defaultDepth)
	maxSGE := cmp.Or(config.SGE, 1)
	if err := cmp.Or(
		d.need(CapSRQ, "shared receive queues"),
		within("SRQConfig.Depth", depth, 0, d.info.MaxSRQDepth, d.info.Name),
		within("SRQConfig.SGE", maxSGE, 0, d.info.MaxSRQSGE, d.info.Name),
	); err != nil {
		return nil, d.createFailed("SRQ", err)
	}
	inner, err := pd.raw().NewSRQ(depth, maxSGE)
	if err != nil {
		return nil, d.createFailed("SRQ", err)
	}
	srq := &SRQ{
		srqHandle: handle.To(inner),
		poster:    poster{pd: pd, toSRQ: inner, recvTargets: d.newPollTargets(inner.Depth())},
		maxSGE:    maxSGE,
	}
	d.srqs.put(inner, srq)
	return srq, nil
}

func (s *SRQ) raw() provider.SRQ { return handle.Get[provider.SRQ](s) }

// noteRecvCQ records that a new QP will complete this SRQ's receives on cq.
func (s *SRQ) noteRecvCQ(cq *CQ) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.recvTargets == nil {
		return
	}
	s.firstCQ = cmp.Or(s.firstCQ, cq)
	if cq != s.firstCQ {
		s.recvTargets.holdUntilClose()
	}
}

// Depth returns the capacity, which may exceed what was asked for.
func (s *SRQ) Depth() int { return s.raw().Depth() }

// PostRecv posts a list of receives, and returns how many of them, counted from the first, are now
// in the queue. If any is invalid, none is posted. A full queue gives [ErrQueueFull].
func (s *SRQ) PostRecv(requests ...RecvWR) (posted int, err error) {
	posted, err = s.postRecvs(requests, s.maxSGE)
	return posted, failed("post receive to SRQ", err)
}

// SetLimit asks for one [AsyncSRQLimitReached] event when fewer than the given number of receives
// are left. Call it again after each event.
func (s *SRQ) SetLimit(receives int) error {
	err := within("the limit", receives, 0, s.Depth(), "this SRQ")
	if err == nil {
		err = s.raw().SetLimit(receives)
	}
	return failed("set SRQ limit", err)
}

// Close releases the SRQ. It fails while QPs use it.
func (s *SRQ) Close() error {
	if err := s.raw().Close(); err != nil {
		return closeFailed("SRQ", "close its QPs", err)
	}
	s.pd.device.srqs.remove(s.raw())
	s.releaseTargets()
	return nil
}
