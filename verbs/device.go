package verbs

import (
	"runtime"
	"sync"
	"weak"

	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

type deviceHandle = handle.Of[provider.Device]

// Device is one adapter, and needs no closing. An adapter is always the same
// pointer, so devices can be compared and used as map keys; one that is removed
// and added again is a new Device.
type Device struct {
	deviceHandle
	info              DeviceInfo
	pollWritesBuffers bool

	// Events name the provider's objects; these find the public ones.
	qps  index[provider.QP, *QP]
	cqs  index[provider.CQ, *CQ]
	srqs index[provider.SRQ, *SRQ]
	mtus index[uint8, int]
}

type index[K comparable, V any] struct {
	mu      sync.RWMutex
	entries map[K]V
}

func (x *index[K, V]) put(key K, value V) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.entries == nil {
		x.entries = map[K]V{}
	}
	x.entries[key] = value
}

func (x *index[K, V]) get(key K) V {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.entries[key]
}

func (x *index[K, V]) remove(key K) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.entries, key)
}

// knownDevices is weak, so that a removed device is forgotten with its last user.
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
	d := &Device{deviceHandle: handle.To(inner), info: publicDeviceInfo(info), pollWritesBuffers: info.Quirks().Has(provider.QuirkPollWritesBuffers)}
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

// Info returns what never changes about the device.
func (d *Device) Info() DeviceInfo { return d.info }

// String returns the device's name.
func (d *Device) String() string { return d.info.Name }

// Quirk is a behaviour of a driver that the library allows for, and that the device cannot be asked about.
type Quirk struct {
	Name, Reason string
}

// Quirks lists the quirks in force on the device. It is for diagnosis: the list changes between releases.
func (d *Device) Quirks() (quirks []Quirk) {
	info := d.raw().Info()
	for _, rule := range info.QuirkRules() {
		quirks = append(quirks, Quirk{rule.Name, rule.Reason})
	}
	return quirks
}

// RingBytes estimates how much of the locked-memory limit the queues of one such QP
// take. It is 0 where the kernel or the embedded provider holds them.
func (d *Device) RingBytes(limits QPLimits) int {
	info := d.raw().Info()
	return info.QPRingBytes(provider.QPLimits(limits))
}

// DeviceInfo is a device's identity, abilities and limits.
type DeviceInfo struct {
	Name string
	// Driver names the kernel's driver, as "mlx5" or "rxe". It is "soft" on the embedded provider.
	Driver       string
	Firmware     string
	GUID         uint64
	VendorID     uint32
	PartID       uint32
	Transport    Transport
	Capabilities Capabilities
	// Ports is how many ports there are. They count from 1.
	Ports int

	MaxQP, MaxQueueDepth, MaxSGE, MaxReadSGE int
	// MaxInline is the most inline data that a QP can be created with.
	MaxInline                      int
	MaxCQ, MaxCQEntries            int
	MaxMR, MaxPD, MaxAH            int
	MaxMRSize                      uint64
	MaxSRQ, MaxSRQDepth, MaxSRQSGE int
	// MaxResponderResources and MaxInitiatorDepth bound the READs and atomics
	// that one QP serves and issues at a time.
	MaxResponderResources, MaxInitiatorDepth int
	MaxMulticastGroups, MaxQPsPerGroup       int
}

func publicDeviceInfo(i provider.DeviceInfo) DeviceInfo {
	return DeviceInfo{
		Name: i.Name, Driver: i.Driver, Firmware: i.Firmware, GUID: i.GUID, VendorID: i.VendorID, PartID: i.PartID,
		Transport: Transport(i.Transport), Capabilities: Capabilities(i.Capabilities), Ports: i.Ports,
		MaxQP: i.MaxQP, MaxQueueDepth: i.MaxQueueDepth, MaxSGE: i.MaxSGE, MaxReadSGE: i.MaxReadSGE,
		MaxInline: i.MaxInline, MaxCQ: i.MaxCQ, MaxCQEntries: i.MaxCQEntries,
		MaxMR: i.MaxMR, MaxPD: i.MaxPD, MaxAH: i.MaxAH, MaxMRSize: i.MaxMRSize,
		MaxSRQ: i.MaxSRQ, MaxSRQDepth: i.MaxSRQDepth, MaxSRQSGE: i.MaxSRQSGE,
		MaxResponderResources: i.MaxResponderResources, MaxInitiatorDepth: i.MaxInitiatorDepth,
		MaxMulticastGroups: i.MaxMulticastGroups, MaxQPsPerGroup: i.MaxQPsPerGroup,
	}
}

// Transport is the protocol family that a device speaks.
type Transport uint8

// The transports. RoCE is TransportIB on a port whose link layer is Ethernet.
const (
	TransportIB Transport = iota
	TransportIWARP
)

// String names the transport.
func (t Transport) String() string {
	return nameOf(t, "Transport", []string{"InfiniBand or RoCE", "iWARP"})
}

// Capabilities is a set of things that a device can do, or demands.
type Capabilities uint32

const (
	// CapUD is unreliable datagram QPs.
	CapUD Capabilities = 1 << iota
	// CapMulticast is multicast groups of UD QPs.
	CapMulticast
	// CapSRQ is shared receive queues.
	CapSRQ
	// CapAtomics is OpFetchAdd and OpCompareSwap.
	CapAtomics
	// CapSendImmediate is OpSendImmediate.
	CapSendImmediate
	// CapWriteImmediate is OpWriteImmediate.
	CapWriteImmediate
	// CapWaitsForReceive means that a message that finds no receive posted
	// waits for one (RNR), instead of ending the connection.
	CapWaitsForReceive
	// CapManualConnect means that QP.Modify alone can connect an RC QP, without
	// the connection manager.
	CapManualConnect
	// CapLastWQEEvent means that a failed QP on an SRQ raises AsyncLastWQEReached.
	CapLastWQEEvent
	// CapLoopbackAddress means that 127.0.0.1 and ::1 can be listened on and dialled.
	CapLoopbackAddress
	// CapAcceptorSendsFirst means that the accepting side may send before the dialling side has.
	CapAcceptorSendsFirst
	// CapPinsMemory means that registered memory counts against ulimit -l.
	CapPinsMemory
	// CapSendInvalidate is OpSendInvalidate.
	CapSendInvalidate
)

// Has reports whether c includes all of want.
func (c Capabilities) Has(want Capabilities) bool { return c&want == want }

// String lists the capabilities.
func (c Capabilities) String() string {
	return namesOf(c, []string{
		"UD", "Multicast", "SRQ", "Atomics", "SendImmediate", "WriteImmediate", "WaitsForReceive",
		"ManualConnect", "LastWQEEvent", "LoopbackAddress", "AcceptorSendsFirst", "PinsMemory", "SendInvalidate",
	})
}
