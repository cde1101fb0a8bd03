package verbs

import "github.com/rdmaloop/rdmaloop/internal/provider"

// DeviceInfo is a device's identity, abilities and limits.
type DeviceInfo struct {
	Name string
	// Driver names the kernel's driver, such as "mlx5" or "rxe". It is "soft" on the embedded
	// provider.
	Driver       string
	Firmware     string
	GUID         uint64
	VendorID     uint32
	PartID       uint32
	Transport    Transport
	Capabilities Capabilities
	// Ports is the number of ports. Port numbers start at 1.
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

// Capabilities is a set of things that a device can do, or that it requires.
type Capabilities uint32

const (
	// CapUD means that the device has unreliable datagram QPs.
	CapUD Capabilities = 1 << iota
	// CapMulticast means that UD QPs can join multicast groups.
	CapMulticast
	// CapSRQ means that the device has shared receive queues.
	CapSRQ
	// CapAtomics means that OpFetchAdd and OpCompareSwap can be posted.
	CapAtomics
	// CapSendImmediate means that OpSendImmediate can be posted.
	CapSendImmediate
	// CapWriteImmediate means that OpWriteImmediate can be posted.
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
	// CapSendInvalidate means that OpSendInvalidate can be posted.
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
