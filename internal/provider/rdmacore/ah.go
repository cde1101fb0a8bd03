//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type ah struct {
	object
	raw *C.struct_ibv_ah
}

func (p *pd) NewAH(attr provider.AHAttr) (provider.AH, error) {
	a := &ah{}
	d := p.device
	create := func() (errno error) {
		if err := cmp.Or(
			d.require(provider.CapUD, "address handles"),
			errs.Within("the port number", int(attr.Port), 1, d.info.Ports, d.info.Name),
		); err != nil {
			return err
		}
		path := toAHAttr(attr)
		a.raw, errno = C.rl_ibv_create_ah(p.raw, &path)
		return checkPointer(a.raw, errno)
	}
	if err := a.open(d, create, &p.object); err != nil {
		return nil, err
	}
	return a, nil
}

func (a *ah) Close() error {
	return a.close(noDependents, func() error { return checkResult(C.rl_ibv_destroy_ah(a.raw)) })
}
