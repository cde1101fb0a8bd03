package provider

import (
	"net/netip"
	"time"
)

// EventChannel carries the events of its ids.
type EventChannel interface {
	FD() int
	// Next is fast. Nothing is reported for an id once it is closed.
	Next() (Event, bool, error)
	NewID(space PortSpace) (ID, error)
	Close() error
}

// PortSpace is rdma_port_space.
type PortSpace uint16

// The port spaces. SpaceTCP is for RC, and the others for UD.
const (
	SpaceIPoIB PortSpace = 0x0002
	SpaceTCP   PortSpace = 0x0106
	SpaceUDP   PortSpace = 0x0111
)

// DefaultQKey is the qkey of SpaceUDP.
const DefaultQKey = 0x01234567

// ID is an rdma_cm_id. Methods follow the librdmacm call of the same name.
type ID interface {
	Bind(addr netip.AddrPort) error
	Listen(backlog int) error
	// ResolveAddr takes a zero src to mean any.
	ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error
	ResolveRoute(timeout time.Duration) error
	// NewQP makes the QP that the CM will drive: RC in INIT, UD in RTS.
	NewQP(pd PD, config QPConfig) (QP, error)
	Connect(param ConnParam) error
	Accept(param ConnParam) error
	Reject(privateData []byte) error
	// QPAttr gives what a QP that the CM does not drive needs to enter state.
	QPAttr(state QPState) (QPAttr, QPAttrMask, error)
	// Establish answers EventConnectResponse.
	Establish() error
	// NotifyEstablished tells the CM that data has arrived. It succeeds if there is nothing to do.
	NotifyEstablished() error
	Disconnect() error
	// AwaitDelivery follows Disconnect. It returns once the process may exit without losing sends that had completed.
	AwaitDelivery()
	// Migrate may run while either channel is being read.
	Migrate(to EventChannel) error
	// Join attaches the id's QP, if it has one and the join is not send-only, before the event is reported.
	Join(group netip.Addr, sendOnly bool) error
	Leave(group netip.Addr) error

	SetTOS(tos uint8) error
	SetACKTimeout(exponent uint8) error
	SetReuseAddr(on bool) error
	SetIPv6Only(on bool) error

	// Route is fast.
	Route() Route
	// Close leaves the id's groups. It fails with EBUSY while the id has a QP.
	Close() error
}

// QPAdopter is an id of a provider whose QPs take long enough to make that it pays to make them ahead.
type QPAdopter interface {
	// AdoptQP is NewQP with a QP from PD.NewQP that is still in RESET. After a failure the caller closes the QP.
	AdoptQP(qp QP) error
}

// Route is where an id stands. Device is nil until the id is tied to one.
// IPv4 addresses are never in their IPv6-mapped form.
type Route struct {
	Device        Device
	Port          uint8
	Local, Remote netip.AddrPort
}

// ConnParam is rdma_conn_param. In an event the depths are in the receiver's
// view, on every transport.
type ConnParam struct {
	PrivateData        []byte
	ResponderResources uint8
	InitiatorDepth     uint8
	RetryCount         uint8
	RNRRetryCount      uint8
	// MinRNRTimer, unless 0, is set on the id's own RC QP before the peer can send. iWARP ignores it.
	MinRNRTimer uint8
	// SRQ and QP describe a QP that the id does not own; in an event, the peer's.
	SRQ bool
	QP  uint32
	// KeepQP and Tune are as in package cmevents. iWARP ignores them.
	KeepQP bool
	Tune   func(acceptance []byte, t *Tuning)
}

// Tuning is what ConnParam.Tune may change, in the units of QPAttr.
type Tuning struct {
	PathMTU                int
	ACKTimeout, RetryCount uint8
}

// UDParam is the address in a UD id's EventEstablished or in EventMulticastJoin.
type UDParam struct {
	Path AHAttr
	QP   uint32
	QKey uint32
}

// EventType is rdma_cm_event_type. Other values can occur.
type EventType uint32

// The classic events.
const (
	EventAddrResolved EventType = iota
	EventAddrError
	EventRouteResolved
	EventRouteError
	EventConnectRequest
	EventConnectResponse
	EventConnectError
	EventUnreachable
	EventRejected
	EventEstablished
	EventDisconnected
	EventDeviceRemoval
	EventMulticastJoin
	EventMulticastError
	EventAddrChange
	EventTimewaitExit
)

// Event is a CM event, copied out and already acknowledged.
type Event struct {
	Type EventType
	// ID is the new id in a connect request, and Listener the id that took it.
	ID, Listener ID
	// Status is the kernel's: 0, a negated errno, or a positive reject reason or UD status.
	Status int32
	// Cause says more than Status can, where the provider knows more. It is usually nil.
	Cause error
	// Conn.PrivateData is set on RC and UD ids alike, and is the receiver's to keep.
	Conn ConnParam
	UD   UDParam
	// Group is the subject of a multicast event.
	Group netip.Addr
}
