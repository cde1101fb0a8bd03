package qpactor

import (
	"bytes"
	"cmp"
	"errors"
	"math"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// EndpointConfig describes datagram endpoints. The zero value works, and zero
// and negative numbers mean what they do in [Config].
type EndpointConfig struct {
	// LocalAddr is the address to open on or dial from, and so picks the device. By default a dial follows
	// the route, and OpenEndpoint takes the first address of the active ports that have UD: IPv4
	// if there is one, and a link-local one only if there is no other.
	LocalAddr netip.Addr
	// Family is as in [Config], and also holds for that default address.
	Family cmevents.Family
	// Space is [cmevents.SpaceUDP] by default, or [cmevents.SpaceIPoIB].
	Space cmevents.PortSpace
	// PrivateData goes to the peer with a dial (up to 180 bytes), or with an acceptance that OnRequest did not make (136).
	PrivateData []byte

	// PerRequest makes ListenEndpoints open an endpoint for each request, instead of one for all.
	// UD has no disconnect, so close each yourself, or set IdleTimeout.
	PerRequest bool
	// MaxEndpoints is the most endpoints that a listener holds: 4,096 by default. On the embedded provider
	// it also stops where the process has only a quarter of its descriptors left, or 2,048 if that is less.
	MaxEndpoints int

	// RecvDepth is how many datagrams an RDMA device can take before the loop has looked. It drops more, and does not
	// count them. The default is 4 MiB of buffers for a loop's first 16 endpoints and 256 buffers for later ones, or
	// fewer if little memory can be registered. The embedded provider has a socket's buffer instead, and takes 256.
	RecvDepth int
	// MailboxSize is how many datagrams may wait for OnDatagram. More are dropped and counted.
	// By default it is as many as fit 8 MiB, at 256 bytes more than their size, and at least 4,096.
	MailboxSize int
	// SendDepth is how many datagrams the device holds at once: 64 by default. More wait in the send queue.
	SendDepth int
	// InlineSize is the largest datagram that is sent without a buffer: 64 bytes by default.
	InlineSize int
	// HighWater is the bytes in the send queue at which Send gives [ErrWouldBlock]: 256 KiB by default.
	HighWater int
	// MaxHandles is the most address handles that an endpoint keeps, one for each
	// address that it sends to: 1,024 by default. At that the longest unused is replaced.
	// The groups that it has joined keep theirs besides.
	MaxHandles int

	// HandshakeTimeout bounds a dial or a Resolve: 30 s by default.
	HandshakeTimeout time.Duration
	// IdleTimeout gracefully closes an endpoint that has moved no datagram for that long. There is none by default.
	IdleTimeout time.Duration
	// CloseTimeout ends a graceful close that has made no progress for that long: 10 s by default.
	CloseTimeout time.Duration

	// TOS is the IP type of service, or InfiniBand's traffic class.
	TOS uint8
}

// EndpointHandler is an endpoint's callbacks. Any may be nil. Those of one
// endpoint run one at a time; those of different endpoints run at once.
type EndpointHandler struct {
	// OnRequest decides on a peer's dial or Resolve, by calling its Accept or
	// Reject before it returns; otherwise the request is rejected. If nil, all are
	// accepted. It is a callback of the endpoint that would serve the peer.
	OnRequest func(r *EndpointRequest)
	// OnOpen comes before every other callback, except the OnRequest of a PerRequest endpoint.
	OnOpen func(e *Endpoint)
	// OnDatagram gets each datagram. Its bytes are lent until it returns.
	OnDatagram func(e *Endpoint, d Datagram)
	// OnWritable follows an ErrWouldBlock, once the send queue has drained to half of HighWater.
	OnWritable func(e *Endpoint)
	// OnSendError says that one accepted datagram did not leave, because the link is down,
	// no path was found, or the device or the host refused it. The endpoint carries on.
	OnSendError func(e *Endpoint, to Peer, err error)
	// OnClose is the last callback, and comes exactly once for every endpoint
	// that was opened, dialled or accepted. err is nil after a graceful close,
	// and otherwise an [*Error] with the first real cause.
	OnClose func(e *Endpoint, err error)

	// OnCMEvent shows the CM events of the endpoint, its requests and its
	// Resolves; those from before it opened follow OnOpen.
	OnCMEvent func(e *Endpoint, event cmevents.Event)
	// OnCompletion shows its work completions. Not every send asks for one.
	OnCompletion func(e *Endpoint, wc verbs.Completion)
	// OnAsyncEvent shows its QP's asynchronous events.
	OnAsyncEvent func(e *Endpoint, event verbs.AsyncEvent)
}

// endpointSettings is a validated EndpointConfig with its defaults, and the handler.
type endpointSettings struct {
	EndpointConfig
	EndpointHandler
	// A mailbox that holds fewer bytes than leastMailboxBytes is not full, whatever MailboxSize says.
	leastMailboxBytes int
	namespace         *sharedNamespace
}

const (
	// defaultMailboxBytes is what the embedded provider's socket may hold, so the mailbox drops nothing that a socket would keep.
	defaultMailboxBytes = 8 << 20
	// A loop's first deepEndpoints have deepRecvBytes of receives, to ride out a burst. That would be too much to pin for each of thousands.
	deepEndpoints, deepRecvBytes = 16, 4 << 20
	shallowRecvDepth             = 256
)

// newEndpointSettings is followed, unless it fails, by a release of the namespace.
func newEndpointSettings(c EndpointConfig, h EndpointHandler) (*endpointSettings, error) {
	err := errors.Join(
		within("RecvDepth", c.RecvDepth, 0, math.MaxInt32),
		within("MailboxSize", c.MailboxSize, 0, 1<<24),
		within("SendDepth", c.SendDepth, 0, math.MaxInt32),
		within("HighWater", c.HighWater, 0, math.MaxInt/8),
		within("MaxHandles", c.MaxHandles, 0, math.MaxInt32),
	)
	if c.Space = cmp.Or(c.Space, cmevents.SpaceUDP); c.Space != cmevents.SpaceUDP && c.Space != cmevents.SpaceIPoIB {
		err = errors.Join(err, errs.Invalid("Config.Space is %s; datagrams need SpaceUDP or SpaceIPoIB", c.Space))
	}
	if err != nil {
		return nil, err
	}
	namespace, err := callersNamespace()
	if err != nil {
		return nil, err
	}
	leastMailboxBytes := 0
	if c.MailboxSize == 0 {
		c.MailboxSize, leastMailboxBytes = 4096, defaultMailboxBytes
	}
	c.LocalAddr, c.PrivateData = c.LocalAddr.Unmap(), bytes.Clone(c.PrivateData)
	c.MaxEndpoints = orNone(c.MaxEndpoints, 4096)
	c.HighWater = cmp.Or(c.HighWater, 256<<10)
	c.MaxHandles = cmp.Or(c.MaxHandles, 1024)
	c.HandshakeTimeout = orNone(c.HandshakeTimeout, 30*time.Second)
	c.IdleTimeout = orNone(c.IdleTimeout, 0)
	c.CloseTimeout = orNone(c.CloseTimeout, 10*time.Second)
	return &endpointSettings{c, h, leastMailboxBytes, namespace}, nil
}

// fitTo sizes the queues of one of so many endpoints of a loop.
func (s *endpointSettings) fitTo(d *queues.Traits, mtu, endpoints int) (queues.LinkSpec, error) {
	info, f := &d.Info, fitter{device: d.Info.Name}
	if !d.Can(provider.CapUD) {
		return queues.LinkSpec{}, errs.Worded(errors.ErrUnsupported, "%s does not support datagrams (UD) or multicast; iWARP has neither", info.Name)
	}
	deepest := min(info.MaxQueueDepth, info.MaxCQEntries/2)
	wanted := shallowRecvDepth
	if endpoints <= deepEndpoints && !d.Has(provider.QuirkBuffersDatagrams) {
		wanted = deepRecvBytes / max(mtu, 1024)
	}
	affordable := int(min(max(d.Budgets.Limit()/64/int64(mtu), 16), int64(wanted)))
	spec := queues.LinkSpec{
		Type: verbs.UD, SendSGE: 1, RecvLead: verbs.UDHeaderSize, RecvSize: mtu,
		RecvDepth: f.fit("Config.RecvDepth", s.RecvDepth, affordable, deepest),
		Inline:    f.fit("Config.InlineSize", s.InlineSize, 64, info.MaxInline),
	}
	spec.SendDepth = f.fit("Config.SendDepth", s.SendDepth, 64, deepestSendQueue(info, spec))
	return spec, f.err
}
