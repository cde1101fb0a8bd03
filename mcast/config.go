package mcast

import (
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Config describes an endpoint. The zero value works. Where zero could be meant,
// it stands for the default and a negative number for none.
type Config struct {
	// LocalAddr picks the device and the network. By default it is the first address of the active
	// ports that have UD: IPv4 if there is one, and a link-local one only if there is no other.
	LocalAddr netip.Addr
	// IgnoreOwn keeps the endpoint from hearing its own datagrams. Other endpoints of the same host still do.
	IgnoreOwn bool
	// RejoinDelay is the wait before a lost membership is joined again: 100 ms by
	// default, and doubled after each failure up to MaxRejoinDelay, 10 s by
	// default. With none, a multicast error ends the membership.
	RejoinDelay, MaxRejoinDelay time.Duration

	// The rest are as in [qpactor.EndpointConfig].
	Space                            cmevents.PortSpace
	RecvDepth, MailboxSize           int
	SendDepth, InlineSize, HighWater int
	MaxHandles                       int
	CloseTimeout                     time.Duration
	TOS                              uint8
}

// Handler is an endpoint's callbacks. Any may be nil. Those of one endpoint run one at a time.
type Handler struct {
	// OnOpen comes before every other callback.
	OnOpen func(e *Endpoint)
	// OnDatagram gets each datagram of the endpoint's groups. Its bytes are lent until it returns.
	OnDatagram func(e *Endpoint, d Datagram)
	// OnUnicast gets a datagram that was sent to this endpoint alone, such as a subscriber's reply.
	OnUnicast func(e *Endpoint, d qpactor.Datagram)
	// OnWritable follows an ErrWouldBlock, when it is worth publishing again.
	OnWritable func(e *Endpoint)
	// OnGroupError says that a membership was lost, or that joining it again has failed.
	// Another try follows, unless Config.RejoinDelay is negative or the group is left.
	OnGroupError func(e *Endpoint, g *Group, err error)
	// OnRejoin says that a lost membership is back. What was published meanwhile was missed.
	OnRejoin func(e *Endpoint, g *Group)
	// OnSendError says that one accepted datagram did not leave. The endpoint carries on.
	OnSendError func(e *Endpoint, to qpactor.Peer, err error)
	// OnClose is the last callback, and comes exactly once. err is nil after a graceful close.
	OnClose func(e *Endpoint, err error)

	// OnCMEvent shows the endpoint's CM events, such as each join with its path.
	OnCMEvent func(e *Endpoint, event cmevents.Event)
	// OnCompletion shows its work completions. Not every send asks for one.
	OnCompletion func(e *Endpoint, wc verbs.Completion)
	// OnAsyncEvent shows its QP's asynchronous events.
	OnAsyncEvent func(e *Endpoint, event verbs.AsyncEvent)
}

// Datagram is one datagram of a group, with its Data, its sender From, and Retain.
type Datagram struct {
	qpactor.Datagram
	// Group is the membership that it came by.
	Group *Group
}

// JoinConfig describes a membership. The zero value publishes and receives.
type JoinConfig struct {
	// SendOnly only publishes, and spares the network from bringing the group's traffic here.
	SendOnly bool
}
