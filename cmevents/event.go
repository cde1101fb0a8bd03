package cmevents

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// EventType is the kind of an [Event]. Newer systems have more; ignore those.
type EventType uint32

const (
	// EventAddrResolved answers ResolveAddr. The id now has its device.
	EventAddrResolved EventType = iota
	// EventAddrError answers ResolveAddr, which may be tried again.
	EventAddrError
	// EventRouteResolved answers ResolveRoute.
	EventRouteResolved
	// EventRouteError answers ResolveRoute.
	EventRouteError
	// EventConnectRequest brings a new id, to accept or reject, and in either case to close.
	EventConnectRequest
	// EventConnectResponse answers Connect with ConnParam.QP on InfiniBand and
	// RoCE. Move that QP to RTS, and call Establish.
	EventConnectResponse
	// EventConnectError means that the handshake failed.
	EventConnectError
	// EventUnreachable means that the peer did not answer. On a datagram id it
	// also reports a rejection, or that nobody listens; Event.Err tells which.
	EventUnreachable
	// EventRejected means that the peer refused, or that nobody listens.
	EventRejected
	// EventEstablished means that the connection is up; messages can arrive
	// before it. The accepting side of a datagram id never gets it.
	EventEstablished
	// EventDisconnected means that the connection has ended. Call Disconnect, if you have not.
	EventDisconnected
	// EventDeviceRemoval means that the id's device is going away. Close the id.
	EventDeviceRemoval
	// EventMulticastJoin answers Join.
	EventMulticastJoin
	// EventMulticastError answers Join, or later ends the membership. Leave and join again.
	EventMulticastError
	// EventAddrChange is advice that the id's interface moved to another hardware address.
	EventAddrChange
	// EventTimewaitExit means that a disconnected QP can be reused. iWARP has no such event.
	EventTimewaitExit
)

// String names the event in words.
func (t EventType) String() string {
	names := [...]string{
		"address resolved", "address error", "route resolved", "route error", "connect request",
		"connect response", "connect error", "unreachable", "rejected", "established", "disconnected",
		"device removal", "multicast join", "multicast error", "address change", "timewait exit",
	}
	if t < EventType(len(names)) {
		return names[t]
	}
	return fmt.Sprintf("EventType(%d)", uint32(t))
}

// Event is something that happened to an id. It is the receiver's to keep.
type Event struct {
	Type EventType
	// ID is the event's subject: in a connect request, the new id.
	ID *ID
	// Listener is the id that took a connect request.
	Listener *ID
	// Err is nil unless the event reports a failure, and is then an [*Error].
	Err error
	// Status is the number that Err was decoded from: a negated errno, or a positive reason.
	Status int32
	// PrivateData is what the peer passed to Connect, Accept or Reject.
	// InfiniBand and RoCE pad it with zeros, so carry your own length in it.
	PrivateData []byte
	// Conn is set on an RC id's connect request, and on the answer to its Connect.
	Conn ConnInfo
	// UD is set on a datagram id's EventEstablished, and on EventMulticastJoin.
	UD UDInfo
	// Group is the subject of a multicast event.
	Group netip.Addr
}

// ConnInfo is what the peer of an RC id asked for or granted.
type ConnInfo struct {
	// ResponderResources and InitiatorDepth are in this side's view: the READs
	// and atomics that it is to serve, and those that it may issue, at a time.
	ResponderResources, InitiatorDepth int
	// RetryCount and RNRRetryCount are what the peer chose for this side's QP. iWARP has neither.
	RetryCount, RNRRetryCount int
	// QPNumber is the number of the peer's QP, and SRQ whether it has one. iWARP tells neither.
	QPNumber uint32
	SRQ      bool
}

// UDInfo is the address of a UD QP or a group. Make an AH from Path to send there.
type UDInfo struct {
	Path     verbs.AHAttr
	QPNumber uint32
	QKey     uint32
}

// String describes the event.
func (e Event) String() string {
	switch {
	case e.Err != nil:
		return fmt.Sprintf("%s: %v", e.Type, e.Err)
	case e.Group.IsValid():
		return fmt.Sprintf("%s: %s", e.Type, e.Group)
	case e.ID != nil:
		return fmt.Sprintf("%s: %s", e.Type, e.ID)
	default:
		return e.Type.String()
	}
}

func (c *Channel) decode(raw *provider.Event) Event {
	event := Event{Type: EventType(raw.Type), Status: raw.Status, PrivateData: raw.Conn.PrivateData, Group: raw.Group}
	if event.Type != EventConnectRequest {
		event.ID = lookup(raw.ID)
	} else if event.Listener = lookup(raw.Listener); event.Listener != nil {
		event.ID = c.adopt(raw.ID, event.Listener.space, &depths{raw.Conn.ResponderResources, raw.Conn.InitiatorDepth})
	}
	if event.ID == nil {
		return event
	}
	if event.ID.space.datagram() {
		event.UD = UDInfo{Path: c.stack.PublicAHAttr(raw.UD.Path), QPNumber: raw.UD.QP, QKey: raw.UD.QKey}
	} else {
		event.Conn = ConnInfo{
			ResponderResources: int(raw.Conn.ResponderResources), InitiatorDepth: int(raw.Conn.InitiatorDepth),
			RetryCount: int(raw.Conn.RetryCount), RNRRetryCount: int(raw.Conn.RNRRetryCount),
			QPNumber: raw.Conn.QP, SRQ: raw.Conn.SRQ,
		}
	}
	event.Err = event.failure(raw.Cause)
	if err, ok := errors.AsType[*Error](event.Err); ok {
		err.Event, err.Status = event.Type, event.Status
	}
	return event
}
