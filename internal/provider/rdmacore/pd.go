//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type pd struct {
	object
	raw *C.struct_ibv_pd
}

func (d *device) NewPD() (provider.PD, error) {
	p := &pd{}
	create := func() (errno error) {
		p.raw, errno = C.rl_ibv_alloc_pd(d.raw)
		return checkPointer(p.raw, errno)
	}
	if err := p.open(d, create); err != nil {
		return nil, err
	}
	return p, nil
}

func (p *pd) Close() error {
	return p.close("QPs, SRQs, memory regions and address handles", func() error {
		return checkResult(C.rl_ibv_dealloc_pd(p.raw))
	})
}
