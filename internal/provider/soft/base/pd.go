//go:build linux

package base

import (
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

// PD is a protection domain. It has every method of [provider.PD] but NewQP, which package soft
// adds, because that must choose a transport. Any goroutine may use it.
type PD struct {
	// Memory finds the regions that are registered in the domain.
	Memory memory.Domain
	dev    *Device
	life   Lifetime
}

// NewPD makes an empty protection domain.
func (d *Device) NewPD() *PD { return &PD{Memory: memory.Domain{Keys: &d.keys}, dev: d} }

// FindPD returns the PD that domain embeds, or nil if domain does not belong to d.
func (d *Device) FindPD(domain provider.PD) *PD {
	if outer, ok := domain.(interface{ self() *PD }); ok && outer.self().dev == d {
		return outer.self()
	}
	return nil
}

// self is promoted to a type that embeds p, which lets FindPD see through that type.
func (p *PD) self() *PD { return p }

// Close retires the domain. It fails with EBUSY while anything that was made in it is open.
func (p *PD) Close() error {
	_, err := p.dev.Retire(&p.life, "regions, QPs, SRQs and address handles")
	return err
}

// Register makes a region of mem. The caller must keep mem in place until the region is closed.
func (p *PD) Register(mem []byte, access provider.Access) (provider.MR, error) {
	if err := p.dev.Retain(&p.life); err != nil {
		return nil, err
	}
	region, err := p.Memory.Register(mem, access)
	if err != nil {
		p.dev.Release(&p.life)
		return nil, err
	}
	return &mr{region: region, domain: p}, nil
}

// mr implements provider.MR.
type mr struct {
	region  *memory.Region
	domain  *PD
	closing sync.Once
}

func (m *mr) Addr() uint64 { return m.region.Addr() }
func (m *mr) LKey() uint32 { return m.region.Key() }
func (m *mr) RKey() uint32 { return m.region.Key() }

func (m *mr) Close() error {
	m.closing.Do(func() {
		m.region.Deregister()
		m.domain.dev.Release(&m.domain.life)
	})
	return nil
}
