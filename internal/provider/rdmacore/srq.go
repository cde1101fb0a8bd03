//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type srq struct {
	object
	queue workQueue
	raw   *C.struct_ibv_srq
	depth int
}

func (p *pd) NewSRQ(depth, maxSGE int) (provider.SRQ, error) {
	s := &srq{}
	d := p.device
	var init C.struct_ibv_srq_init_attr
	create := func() (errno error) {
		if err := cmp.Or(
			d.require(provider.CapSRQ, "shared receive queues"),
			errs.Within("the depth", depth, 1, d.info.MaxSRQDepth, d.info.Name),
			errs.Within("the number of SGEs", maxSGE, 0, d.info.MaxSRQSGE, d.info.Name),
		); err != nil {
			return err
		}
		init.attr.max_wr = C.uint32_t(depth)
		init.attr.max_sge = C.uint32_t(max(maxSGE, 1))
		s.raw, errno = C.rl_ibv_create_srq(p.raw, &init)
		return checkPointer(s.raw, errno)
	}
	if err := s.open(d, create, &p.object); err != nil {
		return nil, err
	}
	s.depth = int(init.attr.max_wr)
	s.queue = newWorkQueue(address(s.raw), tagSRQ)
	d.addEventSource(address(s.raw), &s.object, provider.AsyncEvent{SRQ: s})
	return s, nil
}

func (s *srq) Depth() int { return s.depth }

func (s *srq) SetLimit(receives int) error {
	return s.use(func() error {
		if err := errs.Within("the limit", receives, 0, s.depth, "this SRQ"); err != nil {
			return err
		}
		attr := C.struct_ibv_srq_attr{srq_limit: C.uint32_t(receives)}
		return checkResult(C.rl_ibv_modify_srq(s.raw, &attr, C.IBV_SRQ_LIMIT))
	})
}

func (s *srq) Close() error {
	return s.close("QPs", func() error {
		s.device.removeEventSource(address(s.raw))
		return checkResult(C.rl_ibv_destroy_srq(s.raw))
	})
}
