package provider

import "net/netip"

// Device is one adapter. It needs no closing: the provider holds the adapter
// open while objects made from it exist, and lets go of a removed one when the
// last of them closes. A device that is added again is a new Device.
type Device interface {
	// Info is fast.
	Info() DeviceInfo
	// Port describes a port as it is now. Ports count from 1.
	Port(number uint8) (PortInfo, error)
	// ActiveMTU is that of Port, at a fraction of the cost. It may be some milliseconds old.
	ActiveMTU(port uint8) (int, error)
	NewPD() (PD, error)
	// NewCompChannel takes the completion vector that has the fewest channels, and its CQs use that.
	NewCompChannel() (CompChannel, error)
	// NewCQ makes a queue of at least that many entries. The channel may be nil.
	NewCQ(entries int, channel CompChannel) (CQ, error)
	// NewAsyncQueue subscribes to the device's events. Every queue gets every event.
	NewAsyncQueue() (AsyncQueue, error)
	// Post is fast. It posts b's lists in order and fills in their results; a
	// failed list does not stop later ones. It allocates nothing in steady state.
	Post(b *Batch)
}

// Transport is ibv_transport_type.
type Transport uint8

// The transports. RoCE is TransportIB on an Ethernet link.
const (
	TransportIB Transport = iota
	TransportIWARP
)

// Capabilities is a set of things that a device can do, or demands.
type Capabilities uint32

// The capabilities.
const (
	CapUD Capabilities = 1 << iota
	CapMulticast
	CapSRQ
	CapAtomics
	CapSendImmediate
	CapWriteImmediate
	// CapWaitsForReceive: a message that finds no receive waits (RNR) instead of ending the connection.
	CapWaitsForReceive
	// CapManualConnect: an RC QP can be connected with Modify alone, without the CM.
	CapManualConnect
	// CapLastWQEEvent: an errored QP on an SRQ raises AsyncLastWQEReached.
	CapLastWQEEvent
	// CapLoopbackAddress: 127.0.0.1 and ::1 can be listened on and dialled.
	CapLoopbackAddress
	// CapAcceptorSendsFirst: the accepting side may send before the dialling side has.
	CapAcceptorSendsFirst
	// CapPinsMemory: registrations count against RLIMIT_MEMLOCK.
	CapPinsMemory
	CapSendInvalidate
)

// Has reports whether c includes all of want.
func (c Capabilities) Has(want Capabilities) bool { return c&want == want }

// DeviceInfo is what never changes about a device.
type DeviceInfo struct {
	Name string
	// Driver is the kernel driver's name, such as mlx5 or rxe, or DriverSoft.
	Driver       string
	Firmware     string
	GUID         uint64
	VendorID     uint32
	PartID       uint32
	Transport    Transport
	Capabilities Capabilities
	Ports        int
	// RoCE is set if the transport is TransportIB, and any port is Ethernet.
	RoCE bool

	MaxQP, MaxQueueDepth, MaxSGE, MaxReadSGE int
	// MaxInline is the most inline data that a QP can be created with.
	MaxInline                      int
	MaxCQ, MaxCQEntries            int
	MaxMR, MaxPD, MaxAH            int
	MaxMRSize                      uint64
	MaxSRQ, MaxSRQDepth, MaxSRQSGE int
	// MaxResponderResources and MaxInitiatorDepth bound the READs and atomics that one QP serves and issues.
	MaxResponderResources, MaxInitiatorDepth int
	MaxMulticastGroups, MaxQPsPerGroup       int
	// MaxSendRing is the bytes of the largest send queue, with QuirkSendRingIsLimited. See MaxSendDepth.
	MaxSendRing int
}

// PortState is ibv_port_state.
type PortState uint8

// The port states.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
	PortActiveDefer
)

// LinkLayer is a port's IBV_LINK_LAYER value.
type LinkLayer uint8

// The link layers.
const (
	LinkInfiniBand LinkLayer = iota + 1
	LinkEthernet
)

// GID is a port's or a group's 128-bit address. On RoCEv2 it is an IP address.
type GID = [16]byte

// GIDType is ibv_gid_type.
type GIDType uint8

// The GID types.
const (
	GIDInfiniBand GIDType = iota
	GIDRoCEv1
	GIDRoCEv2
)

// GIDEntry is a used row of a port's GID table.
type GIDEntry struct {
	Index uint8
	GID   GID
	Type  GIDType
}

// PortInfo is a port's present state.
type PortInfo struct {
	State     PortState
	LinkLayer LinkLayer
	// ActiveMTU and MaxMTU are in bytes.
	ActiveMTU, MaxMTU int
	MaxMessageSize    uint32
	LID               uint16
	// Interface names the network interface behind the port, if there is exactly one.
	Interface string
	// Addrs are the IP addresses at which the CM reaches this port, best first.
	Addrs []netip.Addr
	GIDs  []GIDEntry
}

// AsyncQueue is one subscriber's view of a device's asynchronous events.
type AsyncQueue interface {
	FD() int
	// Next is fast.
	Next() (AsyncEvent, bool, error)
	Close() error
}

// AsyncType is ibv_event_type.
type AsyncType uint32

// The asynchronous events.
const (
	AsyncCQError AsyncType = iota
	AsyncQPFatal
	AsyncQPRequestError
	AsyncQPAccessError
	AsyncCommEstablished
	AsyncSQDrained
	AsyncPathMigrated
	AsyncPathMigrationError
	// AsyncDeviceFatal also reports that the device is being removed.
	AsyncDeviceFatal
	AsyncPortActive
	AsyncPortError
	AsyncLIDChange
	AsyncPKeyChange
	AsyncSMChange
	AsyncSRQError
	AsyncSRQLimitReached
	AsyncLastWQEReached
	AsyncClientReregister
	AsyncGIDChange
	AsyncWQFatal
)

// AsyncEvent names at most one object or port.
type AsyncEvent struct {
	Type AsyncType
	QP   QP
	CQ   CQ
	SRQ  SRQ
	Port uint8
}
