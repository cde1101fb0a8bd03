//go:build linux

package soft

import (
	"errors"
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/cm"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/ud"
)

const (
	// guid is a locally administered EUI-64 that spells "soft0".
	guid = 0x0200_736f_6674_3000
	// maxRegionSize is the whole of a process's address space.
	maxRegionSize = 1 << 47
)

// Device is both the provider and its one adapter. Any goroutine may use it.
type Device struct {
	base base.Device

	// These are the device's three parts. Their timeouts may be changed before the device is used.
	CM *cm.Manager
	RC *rc.Service
	UD *ud.Service
}

var processDevice = sync.OnceValue(NewDevice)

// Open returns the provider, which is the same for the whole process.
func Open() (provider.Provider, error) { return processDevice(), nil }

// NewDevice makes a device that shares nothing with any other. It holds nothing that needs closing.
func NewDevice() *Device {
	d := new(Device)
	d.RC = rc.NewService()
	d.UD = ud.NewService(&d.base)
	d.CM = cm.NewManager(d, &d.base, d.RC, d.UD)
	return d
}

// Devices returns d alone.
func (d *Device) Devices() ([]provider.Device, error) { return []provider.Device{d}, nil }

// Info returns the device's name, capabilities and limits.
func (*Device) Info() provider.DeviceInfo {
	return provider.DeviceInfo{
		Name:         base.DeviceName,
		Driver:       provider.DriverSoft,
		GUID:         guid,
		Transport:    provider.TransportIWARP,
		Capabilities: base.Capabilities,
		Ports:        1,

		MaxQP:                 base.MaxObjects,
		MaxQueueDepth:         base.MaxQueueDepth,
		MaxSGE:                memory.MaxSGE,
		MaxReadSGE:            memory.MaxSGE,
		MaxInline:             base.MaxInline,
		MaxCQ:                 base.MaxObjects,
		MaxCQEntries:          base.MaxCQEntries,
		MaxMR:                 memory.MaxRegions,
		MaxMRSize:             maxRegionSize,
		MaxPD:                 base.MaxObjects,
		MaxAH:                 base.MaxObjects,
		MaxSRQ:                base.MaxObjects,
		MaxSRQDepth:           base.MaxQueueDepth,
		MaxSRQSGE:             memory.MaxSGE,
		MaxResponderResources: base.MaxReadDepth,
		MaxInitiatorDepth:     base.MaxReadDepth,
		MaxMulticastGroups:    base.MaxObjects,
		MaxQPsPerGroup:        base.MaxObjects,
	}
}

// ActiveMTU returns the MTU, which never changes.
func (*Device) ActiveMTU(uint8) (int, error) { return base.MTU, nil }

// Port describes the device's one port, which has all the addresses of the host.
func (*Device) Port(number uint8) (provider.PortInfo, error) {
	if err := base.CheckPort(number); err != nil {
		return provider.PortInfo{}, err
	}
	info := provider.PortInfo{
		State:          provider.PortActive,
		LinkLayer:      provider.LinkEthernet,
		ActiveMTU:      base.MTU,
		MaxMTU:         base.MTU,
		MaxMessageSize: base.MaxMessageSize,
	}
	for i, local := range sock.LocalAddrs() {
		if !sock.NeedsZone(local.Addr) {
			info.Addrs = append(info.Addrs, local.Addr)
		}
		// A host can have more addresses than the GID table has rows.
		if int(local.GIDIndex) == i {
			entry := provider.GIDEntry{Index: local.GIDIndex, GID: local.Addr.As16(), Type: provider.GIDRoCEv2}
			info.GIDs = append(info.GIDs, entry)
		}
	}
	return info, nil
}

// NewEventChannel opens a channel of the connection manager.
func (d *Device) NewEventChannel() (provider.EventChannel, error) { return d.CM.NewEventChannel() }

// NewAsyncQueue subscribes to the device's asynchronous events.
func (d *Device) NewAsyncQueue() (provider.AsyncQueue, error) { return d.base.NewAsyncQueue() }

// NewCompChannel makes a completion channel.
func (d *Device) NewCompChannel() (provider.CompChannel, error) { return d.base.NewCompChannel() }

// NewCQ makes a completion queue. The channel may be nil.
func (d *Device) NewCQ(entries int, channel provider.CompChannel) (provider.CQ, error) {
	return d.base.NewCQ(entries, channel)
}

// NewPD makes a protection domain.
func (d *Device) NewPD() (provider.PD, error) { return &pd{PD: d.base.NewPD(), dev: d}, nil }

// pd adds NewQP to a base.PD. Package base cannot have that method, because packages rc and ud
// import it.
type pd struct {
	*base.PD
	dev *Device
}

func (p *pd) NewQP(config provider.QPConfig) (provider.QP, error) {
	var q provider.QP
	var err error
	switch config.Type {
	case provider.RC:
		q, err = p.dev.RC.NewQP(p.PD, config)
	case provider.UD:
		q, err = p.dev.UD.NewQP(p.PD, config, sock.LocalAddr{})
	default:
		err = fmt.Errorf("QP type %d: %w", config.Type, errors.ErrUnsupported)
	}
	if err != nil {
		return nil, err
	}
	return q, nil
}
