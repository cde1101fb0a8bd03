package mcast

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/multicast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	defaultRejoinDelay    = 100 * time.Millisecond
	defaultMaxRejoinDelay = 10 * time.Second
)

// Config describes an endpoint. The zero value works: a field that is zero takes its default. Where
// a field can be turned off, a negative value does that.
type Config struct {
	// LocalAddr picks the device and the network. By default the endpoint picks among the addresses
	// of the active ports that support UD. It takes a link-local address only if there is no other.
	// Apart from that it prefers IPv4 to IPv6, and then takes the first address that it finds.
	LocalAddr netip.Addr
	// IgnoreOwn keeps the endpoint from receiving its own datagrams. Other endpoints on the same
	// host still receive them.
	IgnoreOwn bool
	// RejoinDelay is the wait before a lost group is joined again, 100 ms by default. The wait
	// doubles after each failure, up to MaxRejoinDelay, which is 10 s by default. If RejoinDelay is
	// negative, a multicast error ends the membership.
	RejoinDelay, MaxRejoinDelay time.Duration

	// The remaining fields set the CM's port space, the sizes of the queues, the limit on address
	// handles, the time for a close, and the type of service. [qpactor.EndpointConfig] gives their
	// meanings and defaults.
	Space                            cmevents.PortSpace
	RecvDepth, MailboxSize           int
	SendDepth, InlineSize, HighWater int
	MaxHandles                       int
	CloseTimeout                     time.Duration
	TOS                              uint8
}

// backoff returns the waits before a rejoin, with their defaults filled in.
func (c *Config) backoff() multicast.Backoff {
	initial := cmp.Or(c.RejoinDelay, defaultRejoinDelay)
	limit := cmp.Or(c.MaxRejoinDelay, defaultMaxRejoinDelay)
	return multicast.Backoff{Initial: initial, Max: max(limit, initial)}
}

// endpointConfig returns the settings of the UD endpoint that does the work.
func (c *Config) endpointConfig() qpactor.EndpointConfig {
	return qpactor.EndpointConfig{
		LocalAddr:    c.LocalAddr,
		Space:        c.Space,
		RecvDepth:    c.RecvDepth,
		MailboxSize:  c.MailboxSize,
		SendDepth:    c.SendDepth,
		InlineSize:   c.InlineSize,
		HighWater:    c.HighWater,
		MaxHandles:   c.MaxHandles,
		CloseTimeout: c.CloseTimeout,
		TOS:          c.TOS,
	}
}

// Handler has an endpoint's callbacks. Any of them may be nil. The callbacks of one endpoint run
// one at a time.
type Handler struct {
	// OnOpen comes before every other callback.
	OnOpen func(e *Endpoint)
	// OnDatagram gets each datagram of the endpoint's groups. The bytes are valid until the
	// callback returns. To keep them, copy them or call Retain.
	OnDatagram func(e *Endpoint, d Datagram)
	// OnUnicast gets a datagram that was sent to this endpoint alone, such as a subscriber's reply.
	OnUnicast func(e *Endpoint, d qpactor.Datagram)
	// OnWritable runs after a call has returned ErrWouldBlock, once it is worth publishing again.
	OnWritable func(e *Endpoint)
	// OnGroupError says that a membership was lost, or that an attempt to rejoin has failed. The
	// endpoint tries again, unless Config.RejoinDelay is negative or you leave the group.
	OnGroupError func(e *Endpoint, g *Group, err error)
	// OnRejoin says that a lost membership is back. What was published meanwhile was missed.
	OnRejoin func(e *Endpoint, g *Group)
	// OnSendError says that one accepted datagram could not be sent. The endpoint carries on.
	OnSendError func(e *Endpoint, to qpactor.Peer, err error)
	// OnClose is the last callback, and comes exactly once. err is nil after a graceful close.
	OnClose func(e *Endpoint, err error)

	// OnCMEvent shows the endpoint's CM events, such as each join with its path.
	OnCMEvent func(e *Endpoint, event cmevents.Event)
	// OnCompletion shows the endpoint's work completions. Not every send asks for one.
	OnCompletion func(e *Endpoint, wc verbs.Completion)
	// OnAsyncEvent shows the asynchronous events of the endpoint's QP.
	OnAsyncEvent func(e *Endpoint, event verbs.AsyncEvent)
}

// Datagram is one datagram that was published to a group. The embedded [qpactor.Datagram] has its
// bytes in Data, its sender in From, and the method Retain.
type Datagram struct {
	qpactor.Datagram
	// Group is the membership through which the datagram arrived.
	Group *Group
}

// JoinConfig describes a membership. The zero value publishes and receives.
type JoinConfig struct {
	// SendOnly only publishes, and spares the network from bringing the group's traffic here.
	SendOnly bool
}
