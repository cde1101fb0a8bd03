package faulty

import (
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type device struct {
	provider *Provider
	inner    provider.Device
	// info is the inner device's description, less what the Config takes away.
	info    provider.DeviceInfo
	removed atomic.Bool
	// openQPs is counted here so that a lowered MaxQP can be enforced.
	openQPs atomic.Int64
}

// deviceFor returns the wrapper of inner, which it makes on first use.
func (p *Provider) deviceFor(inner provider.Device) *device {
	p.mu.Lock()
	defer p.mu.Unlock()
	d := p.devices[inner]
	if d == nil {
		d = &device{provider: p, inner: inner, info: p.config.restrict(inner.Info())}
		d.removed.Store(p.removed)
		p.devices[inner] = d
	}
	return d
}

// restrict returns info without the capabilities, and within the limits, that c sets.
func (c *Config) restrict(info provider.DeviceInfo) provider.DeviceInfo {
	info.Capabilities &^= c.Without
	if c.Without.Has(provider.CapSRQ) {
		info.MaxSRQ = 0
		info.MaxSRQDepth = 0
		info.MaxSRQSGE = 0
	}
	if c.NoInline {
		info.MaxInline = 0
	}
	if c.MaxSGE > 0 {
		info.MaxSGE = min(info.MaxSGE, c.MaxSGE)
		info.MaxReadSGE = min(info.MaxReadSGE, c.MaxSGE)
		info.MaxSRQSGE = min(info.MaxSRQSGE, c.MaxSGE)
	}
	if c.MaxQP > 0 {
		info.MaxQP = min(info.MaxQP, c.MaxQP)
	}
	return info
}

// gone reports whether the device has been removed. It reports false for a nil device.
func (d *device) gone() bool { return d != nil && d.removed.Load() }

// check returns the error with which a call on the device must fail, or nil.
func (d *device) check(call Call) error {
	if d.gone() {
		return syscall.EIO
	}
	return d.provider.fault(call)
}

// require fails if the Config has taken away any of the wanted capabilities.
func (d *device) require(want provider.Capabilities) error {
	if d.provider.config.Without&want != 0 {
		return fmt.Errorf("%w: %w", errors.ErrUnsupported, syscall.EOPNOTSUPP)
	}
	return nil
}

func (d *device) Info() provider.DeviceInfo { return d.info }

func (d *device) Port(number uint8) (provider.PortInfo, error) {
	if err := d.check(QueryPort); err != nil {
		return provider.PortInfo{}, err
	}
	return d.inner.Port(number)
}

func (d *device) ActiveMTU(port uint8) (int, error) {
	if err := d.check(QueryPort); err != nil {
		return 0, err
	}
	return d.inner.ActiveMTU(port)
}

type pd struct {
	object
	inner provider.PD
}

func (d *device) NewPD() (provider.PD, error) {
	if err := d.check(NewPD); err != nil {
		return nil, err
	}
	inner, err := d.inner.NewPD()
	if err != nil {
		return nil, err
	}
	made := &pd{inner: inner}
	made.init(d.provider, d, "PD")
	return made, nil
}

func (o *pd) Close() error { return o.close(o.inner.Close, nil) }

type mr struct {
	object
	provider.MR
}

func (o *pd) Register(mem []byte, access provider.Access) (provider.MR, error) {
	return o.newMR(func() (provider.MR, error) { return o.inner.Register(mem, access) })
}

func (o *pd) RegisterDevice(mem provider.DeviceMemory, access provider.Access) (provider.MR, error) {
	registrar, ok := o.inner.(provider.DeviceRegistrar)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	return o.newMR(func() (provider.MR, error) { return registrar.RegisterDevice(mem, access) })
}

func (o *pd) newMR(register func() (provider.MR, error)) (provider.MR, error) {
	if err := o.device.check(Register); err != nil {
		return nil, err
	}
	inner, err := register()
	if err != nil {
		return nil, err
	}
	made := &mr{MR: inner}
	made.init(o.provider, o.device, "MR")
	return made, nil
}

func (m *mr) Close() error { return m.close(m.MR.Close, nil) }

type ah struct {
	object
	inner provider.AH
}

func (o *pd) NewAH(attr provider.AHAttr) (provider.AH, error) {
	if err := errors.Join(o.device.require(provider.CapUD), o.device.check(NewAH)); err != nil {
		return nil, err
	}
	inner, err := o.inner.NewAH(attr)
	if err != nil {
		return nil, err
	}
	made := &ah{inner: inner}
	made.init(o.provider, o.device, "AH")
	return made, nil
}

func (a *ah) Close() error { return a.close(a.inner.Close, nil) }

type srq struct {
	object
	inner provider.SRQ
}

func (o *pd) NewSRQ(depth, maxSGE int) (provider.SRQ, error) {
	if err := errors.Join(o.device.require(provider.CapSRQ), o.device.check(NewSRQ)); err != nil {
		return nil, err
	}
	if maxSGE > o.device.info.MaxSRQSGE {
		return nil, syscall.EINVAL
	}
	inner, err := o.inner.NewSRQ(depth, maxSGE)
	if err != nil {
		return nil, err
	}
	made := &srq{inner: inner}
	made.init(o.provider, o.device, "SRQ")
	store(o.provider, o.provider.srqs, inner, made)
	return made, nil
}

func (s *srq) Depth() int { return s.inner.Depth() }

func (s *srq) SetLimit(receives int) error {
	if err := s.device.check(SetSRQLimit); err != nil {
		return err
	}
	return s.inner.SetLimit(receives)
}

func (s *srq) Close() error {
	return s.close(s.inner.Close, func() { remove(s.provider, s.provider.srqs, s.inner) })
}
