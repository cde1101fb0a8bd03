package provider

import "net/netip"

// Device is one adapter. It needs no closing. The provider keeps the adapter open while objects
// that were made from it exist, and releases a removed adapter when the last of them closes. An
// adapter that is added again is a new Device.
type Device interface {
	// Info returns the device's identity and limits. It is fast.
	Info() DeviceInfo
	// Port queries a port's present state. Port numbers start at 1.
	Port(number uint8) (PortInfo, error)
	// ActiveMTU returns a port's MTU, at a fraction of the cost of Port. The answer may be some
	// milliseconds old.
	ActiveMTU(port uint8) (int, error)
	NewPD() (PD, error)
	// NewCompChannel makes a channel on the completion vector that has the fewest channels. The
	// channel's CQs use that vector.
	NewCompChannel() (CompChannel, error)
	// NewCQ makes a queue of at least that many entries. The channel may be nil.
	NewCQ(entries int, channel CompChannel) (CQ, error)
	// NewAsyncQueue subscribes to the device's events. Every queue gets every event.
	NewAsyncQueue() (AsyncQueue, error)
	// Post posts b's lists in order, and fills in their results. A list that fails does not stop
	// later ones. Post is fast, and allocates nothing in steady state.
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

// The capabilities. Package verbs has constants of the same names and values, and documents them.
const (
	CapUD Capabilities = 1 << iota
	CapMulticast
	CapSRQ
	CapAtomics
	CapSendImmediate
	CapWriteImmediate
	CapWaitsForReceive
	CapManualConnect
	CapLastWQEEvent
	CapLoopbackAddress
	CapAcceptorSendsFirst
	CapPinsMemory
	CapSendInvalidate
)

// Has reports whether c includes all of want.
func (c Capabilities) Has(want Capabilities) bool { return c&want == want }

// DeviceInfo holds a device's identity, capabilities and limits, which never change.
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
	// MaxResponderResources and MaxInitiatorDepth bound the READs and atomics that one QP serves
	// and issues.
	MaxResponderResources, MaxInitiatorDepth int
	MaxMulticastGroups, MaxQPsPerGroup       int
	// MaxSendRing is the size in bytes of the largest send queue. It is 0 unless the device has
	// QuirkSendRingIsLimited. MaxSendDepth turns it into a depth.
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
	// Next returns the next event. It is fast.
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

// AsyncEvent is something that happened outside any work request. It names at most one object or
// port.
type AsyncEvent struct {
	Type AsyncType
	QP   QP
	CQ   CQ
	SRQ  SRQ
	Port uint8
}
