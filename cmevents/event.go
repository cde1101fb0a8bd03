package cmevents

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// EventType is the kind of an [Event]. Newer systems have more kinds than are listed here; ignore
// those.
type EventType uint32

const (
	// EventAddrResolved means that ResolveAddr succeeded. The id now has its device.
	EventAddrResolved EventType = iota
	// EventAddrError means that ResolveAddr failed. It may be tried again.
	EventAddrError
	// EventRouteResolved means that ResolveRoute succeeded.
	EventRouteResolved
	// EventRouteError means that ResolveRoute failed.
	EventRouteError
	// EventConnectRequest brings a new id. Accept or reject it, and in either case close it in the
	// end.
	EventConnectRequest
	// EventConnectResponse means that the peer accepted a Connect that named ConnParam.QP, on
	// InfiniBand or RoCE. Move that QP to RTS, and call Establish.
	EventConnectResponse
	// EventConnectError means that the handshake failed.
	EventConnectError
	// EventUnreachable means that the peer did not answer. On a datagram id it
	// also reports a rejection, or that nobody listens; Event.Err tells which.
	EventUnreachable
	// EventRejected means that the peer refused, or that nobody listens.
	EventRejected
	// EventEstablished means that the connection is up. Messages can arrive before this event. The
	// accepting side of a datagram id never gets it.
	EventEstablished
	// EventDisconnected means that the connection has ended. Call Disconnect, if you have not.
	EventDisconnected
	// EventDeviceRemoval means that the id's device is going away. Close the id.
	EventDeviceRemoval
	// EventMulticastJoin means that Join succeeded.
	EventMulticastJoin
	// EventMulticastError means that Join failed, or that the membership was lost later. Leave the
	// group and join it again.
	EventMulticastError
	// EventAddrChange means that the id's interface has moved to another hardware address. It is
	// only advice.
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

// Event is something that happened to an id. The receiver may keep it, with its private data.
type Event struct {
	Type EventType
	// ID is the id that the event is about. In a connect request it is the new id.
	ID *ID
	// Listener is the id that took a connect request.
	Listener *ID
	// Err is an [*Error] if the event reports a failure, and otherwise nil.
	Err error
	// Status is the number that Err was decoded from: a negated errno, or a positive reason.
	Status int32
	// PrivateData is what the peer passed to Connect, Accept or Reject. InfiniBand and RoCE pad it
	// with zeros, so include its length in the data if you need it.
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
	// ResponderResources and InitiatorDepth are given from this side's point of view: how many
	// READs and atomics it is to serve, and how many it may issue, at a time.
	ResponderResources, InitiatorDepth int
	// RetryCount and RNRRetryCount are what the peer chose for this side's QP. iWARP has neither.
	RetryCount, RNRRetryCount int
	// QPNumber is the number of the peer's QP, and SRQ says whether that QP uses an SRQ. iWARP
	// reports neither.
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

// decode turns a provider's event into an Event. The result has no ID if the id, or the listener of
// a request, has been closed. For a request, the caller holds c.fetchMu.
func (c *Channel) decode(raw *provider.Event) Event {
	event := Event{Type: EventType(raw.Type), Status: raw.Status, PrivateData: raw.Conn.PrivateData, Group: raw.Group}
	if event.Type == EventConnectRequest {
		event.Listener = openID(raw.Listener)
		if event.Listener != nil {
			request := &depths{responder: raw.Conn.ResponderResources, initiator: raw.Conn.InitiatorDepth}
			event.ID = c.register(&ID{inner: raw.ID, space: event.Listener.space, request: request})
		}
	} else {
		event.ID = openID(raw.ID)
	}
	if event.ID == nil {
		return event
	}
	if event.ID.space.isDatagram() {
		event.UD = UDInfo{Path: c.stack.PublicAHAttr(raw.UD.Path), QPNumber: raw.UD.QP, QKey: raw.UD.QKey}
	} else {
		event.Conn = ConnInfo{
			ResponderResources: int(raw.Conn.ResponderResources),
			InitiatorDepth:     int(raw.Conn.InitiatorDepth),
			RetryCount:         int(raw.Conn.RetryCount),
			RNRRetryCount:      int(raw.Conn.RNRRetryCount),
			QPNumber:           raw.Conn.QP,
			SRQ:                raw.Conn.SRQ,
		}
	}
	event.Err = event.failure(raw.Cause)
	if err, ok := errors.AsType[*Error](event.Err); ok {
		err.Event = event.Type
		err.Status = event.Status
	}
	return event
}
