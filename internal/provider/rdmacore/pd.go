//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type pd struct {
	object
	c *C.struct_ibv_pd
}

func (d *device) NewPD() (provider.PD, error) {
	p := &pd{}
	if err := p.open(d, func() (errno error) {
		p.c, errno = C.rl_ibv_alloc_pd(d.c)
		return made(p.c, errno)
	}); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *pd) Close() error {
	return p.close("QPs, SRQs, memory regions and address handles", func() error {
		return returned(C.rl_ibv_dealloc_pd(p.c))
	})
}

type ah struct {
	object
	c *C.struct_ibv_ah
}

func (p *pd) NewAH(attr provider.AHAttr) (provider.AH, error) {
	a := &ah{}
	if err := a.open(p.device, func() (errno error) {
		if err := cmp.Or(
			p.device.require(provider.CapUD, "address handles"),
			inRange("the port number", int(attr.Port), 1, p.device.info.Ports),
		); err != nil {
			return err
		}
		path := toAHAttr(attr)
		a.c, errno = C.rl_ibv_create_ah(p.c, &path)
		return made(a.c, errno)
	}, &p.object); err != nil {
		return nil, err
	}
	return a, nil
}

func (a *ah) Close() error {
	return a.close("", func() error { return returned(C.rl_ibv_destroy_ah(a.c)) })
}

type srq struct {
	object
	queue workQueue
	c     *C.struct_ibv_srq
	depth int
}

func (p *pd) NewSRQ(depth, maxSGE int) (provider.SRQ, error) {
	s, d := &srq{}, p.device
	var init C.struct_ibv_srq_init_attr
	if err := s.open(d, func() (errno error) {
		if err := cmp.Or(
			d.require(provider.CapSRQ, "shared receive queues"),
			inRange("the depth", depth, 1, d.info.MaxSRQDepth),
			inRange("the number of SGEs", maxSGE, 0, d.info.MaxSRQSGE),
		); err != nil {
			return err
		}
		init.attr.max_wr, init.attr.max_sge = C.uint32_t(depth), C.uint32_t(max(maxSGE, 1))
		s.c, errno = C.rl_ibv_create_srq(p.c, &init)
		return made(s.c, errno)
	}, &p.object); err != nil {
		return nil, err
	}
	s.depth = int(init.attr.max_wr)
	s.queue = newWorkQueue(address(s.c), true)
	d.addSubject(address(s.c), &s.object, provider.AsyncEvent{SRQ: s})
	return s, nil
}

func (s *srq) Depth() int { return s.depth }

func (s *srq) SetLimit(receives int) error {
	return s.use(func() error {
		if err := inRange("the limit", receives, 0, s.depth); err != nil {
			return err
		}
		attr := C.struct_ibv_srq_attr{srq_limit: C.uint32_t(receives)}
		return returned(C.rl_ibv_modify_srq(s.c, &attr, C.IBV_SRQ_LIMIT))
	})
}

func (s *srq) Close() error {
	return s.close("QPs", func() error {
		s.device.dropSubject(address(s.c))
		return returned(C.rl_ibv_destroy_srq(s.c))
	})
}
