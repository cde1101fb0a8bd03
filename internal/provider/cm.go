package provider

import (
	"net/netip"
	"time"
)

// EventChannel carries the events of its ids.
type EventChannel interface {
	FD() int
	// Next returns the next event. It reports nothing for an id that is closed. It is fast.
	Next() (Event, bool, error)
	NewID(space PortSpace) (ID, error)
	Close() error
}

// PortSpace is rdma_port_space.
type PortSpace uint16

// The port spaces. SpaceTCP is for RC. SpaceUDP and SpaceIPoIB are for UD.
const (
	SpaceIPoIB PortSpace = 0x0002
	SpaceTCP   PortSpace = 0x0106
	SpaceUDP   PortSpace = 0x0111
)

// DefaultQKey is the qkey of SpaceUDP.
const DefaultQKey = 0x01234567

// ID is an rdma_cm_id. Unless its comment says otherwise, a method does what the librdmacm call of
// the same name does.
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
	// QPAttr returns the attributes with which a QP that the CM does not drive can enter state.
	QPAttr(state QPState) (QPAttr, QPAttrMask, error)
	// Establish completes the handshake after EventConnectResponse.
	Establish() error
	// NotifyEstablished tells the CM that data has arrived. It succeeds if there is nothing to do.
	NotifyEstablished() error
	Disconnect() error
	// AwaitDelivery may be called after Disconnect. It returns once the process can exit without
	// losing sends that had completed.
	AwaitDelivery()
	// Migrate may run while either channel is being read.
	Migrate(to EventChannel) error
	// Join starts joining a group. Unless the join is send-only, the id's QP, if it has one, is
	// attached before the event is reported.
	Join(group netip.Addr, sendOnly bool) error
	Leave(group netip.Addr) error

	SetTOS(tos uint8) error
	SetACKTimeout(exponent uint8) error
	SetReuseAddr(on bool) error
	SetIPv6Only(on bool) error

	// Route returns the id's addresses and device. It is fast.
	Route() Route
	// Close destroys the id, and leaves its groups. It fails with EBUSY while the id has a QP.
	Close() error
}

// QPAdopter is an ID that can take a QP that was made ahead of time. A provider offers this if its
// QPs are slow to make.
type QPAdopter interface {
	// AdoptQP makes qp the QP that the CM drives. It must come from PD.NewQP and still be in RESET.
	// If AdoptQP fails, the caller closes the QP.
	AdoptQP(qp QP) error
}

// QuickID is an ID whose calls for an RC connection wait for nothing, and take about as long as a
// post. The same holds for its QP's Modify and Close. A reactor may therefore make them itself.
type QuickID interface {
	// CatchEvent keeps the id's next event off its channel until CaughtEvent is called, which
	// spares the channel's reader a wake-up. It catches no event that has to follow an unfetched
	// one.
	CatchEvent()
	// CaughtEvent ends a CatchEvent, and returns the event that was caught, or nil. The caller must
	// handle it before any event of the id that the channel gives later.
	CaughtEvent() *Event
}

// Route holds an id's addresses and device. Device is nil until the id is tied to one. IPv4
// addresses are never in their IPv6-mapped form.
type Route struct {
	Device        Device
	Port          uint8
	Local, Remote netip.AddrPort
}

// ConnParam is rdma_conn_param. In an event, on every transport, the depths are given from the
// point of view of the side that receives the event.
type ConnParam struct {
	PrivateData        []byte
	ResponderResources uint8
	InitiatorDepth     uint8
	RetryCount         uint8
	RNRRetryCount      uint8
	// MinRNRTimer, unless it is 0, is set on the id's own RC QP before the peer can send. iWARP
	// ignores it.
	MinRNRTimer uint8
	// SRQ and QP describe a QP that the id does not own. In an event they describe the peer's QP.
	SRQ bool
	QP  uint32
	// KeepQP makes Disconnect leave the id's own QP working. iWARP ignores it.
	KeepQP bool
	// Tune, if set, may change the attributes that the id's own QP is about to get. On both sides,
	// acceptance is the private data that was passed to Accept. iWARP never calls it.
	Tune func(acceptance []byte, t *Tuning)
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

// The events that every version of librdmacm has.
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
	// ID is the id that the event is about. In a connect request it is the new id, and Listener is
	// the id that took the request.
	ID, Listener ID
	// Status is the kernel's: 0, a negated errno, or a positive reject reason or UD status.
	Status int32
	// Cause says more than Status can, where the provider knows more. It is usually nil.
	Cause error
	// Conn.PrivateData is set on RC and UD ids alike. The receiver may keep it.
	Conn ConnParam
	UD   UDParam
	// Group is the subject of a multicast event.
	Group netip.Addr
}
