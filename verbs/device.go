package verbs

import (
	"runtime"
	"sync"
	"weak"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type deviceHandle = handle.Of[provider.Device]

// Device is one adapter. It needs no closing. An adapter is always represented by the same pointer,
// so devices can be compared and used as map keys. An adapter that is removed and added again is a
// new Device.
type Device struct {
	deviceHandle
	info DeviceInfo
	// pollWritesBuffers is set if the device's queues need [pollTargets].
	pollWritesBuffers bool

	// Events name the provider's objects. These indexes lead from those objects to the public
	// objects.
	qps  index[provider.QP, *QP]
	cqs  index[provider.CQ, *CQ]
	srqs index[provider.SRQ, *SRQ]
	// mtus has each port's active MTU, as of the port's latest query.
	mtus index[uint8, int]
}

// knownDevices has the one Device for each of the providers' devices. Its pointers are weak, so
// that a removed device is forgotten once nobody uses it.
var knownDevices struct {
	sync.Mutex
	public map[provider.Device]weak.Pointer[Device]
}

func deviceFor(inner provider.Device) *Device {
	if inner == nil {
		return nil
	}
	knownDevices.Lock()
	defer knownDevices.Unlock()
	if d := knownDevices.public[inner].Value(); d != nil {
		return d
	}
	if knownDevices.public == nil {
		knownDevices.public = map[provider.Device]weak.Pointer[Device]{}
	}
	info := inner.Info()
	d := &Device{
		deviceHandle:      handle.To(inner),
		info:              publicDeviceInfo(info),
		pollWritesBuffers: info.Quirks().Has(provider.QuirkPollWritesBuffers),
	}
	knownDevices.public[inner] = weak.Make(d)
	runtime.AddCleanup(d, forgetDevice, inner)
	return d
}

func forgetDevice(inner provider.Device) {
	knownDevices.Lock()
	defer knownDevices.Unlock()
	if knownDevices.public[inner].Value() == nil {
		delete(knownDevices.public, inner)
	}
}

func (d *Device) raw() provider.Device { return handle.Get[provider.Device](d) }

// Info returns the device's identity, capabilities and limits, which never change.
func (d *Device) Info() DeviceInfo { return d.info }

// String returns the device's name.
func (d *Device) String() string { return d.info.Name }

// Quirk is a behaviour of a driver that no query reveals, and that the library works around.
type Quirk struct {
	Name, Reason string
}

// Quirks lists the quirks that apply to the device. Use it only for diagnosis, because the list
// changes between releases.
func (d *Device) Quirks() (quirks []Quirk) {
	info := d.raw().Info()
	for _, rule := range info.QuirkRules() {
		quirks = append(quirks, Quirk{Name: rule.Name, Reason: rule.Reason})
	}
	return quirks
}

// RingBytes estimates how much locked memory the queues of one QP with these limits take. It
// returns 0 where the kernel or the embedded provider allocates the queues.
func (d *Device) RingBytes(limits QPLimits) int {
	info := d.raw().Info()
	return info.QPRingBytes(provider.QPLimits(limits))
}
