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
)

// EndpointConfig describes datagram endpoints. The zero value works. As in [Config], zero stands
// for the default in each field. For a timeout, and for MaxEndpoints and InlineSize, a negative
// number stands for none.
type EndpointConfig struct {
	// LocalAddr is the address to open on or to dial from, and so it picks the device. By default a
	// dial follows the route, and OpenEndpoint takes the first address of the active ports that
	// have UD. It prefers IPv4, and takes a link-local address only if there is no other.
	LocalAddr netip.Addr
	// Family restricts a dial's or a listener's address, and the default LocalAddr, to IPv4 or
	// IPv6.
	Family cmevents.Family
	// Space is the connection manager's port space, which is the set of port numbers that a
	// listener and its peers use: [cmevents.SpaceUDP], the default, or [cmevents.SpaceIPoIB].
	Space cmevents.PortSpace
	// PrivateData goes to the peer with a dial, where it may have up to 180 bytes. A listener with
	// no OnRequest sends it with each acceptance, where it may have up to 136 bytes.
	PrivateData []byte

	// PerRequest makes ListenEndpoints open an endpoint for each request, instead of one for all.
	// UD has no disconnect, so close each endpoint yourself, or set IdleTimeout.
	PerRequest bool
	// MaxEndpoints is the most endpoints that a listener holds: 4,096 by default. On the embedded
	// provider a listener also leaves the process a quarter of its descriptors, or 2,048 if that is
	// less, and refuses a request that would need one of those.
	MaxEndpoints int

	// RecvDepth is how many datagrams an RDMA device can take before the loop has polled it. The
	// device drops any more, and does not count them. The default is:
	//
	//   - 256 on the embedded provider, where datagrams wait in a socket's buffer.
	//   - 256 if the loop already has 16 other endpoints.
	//   - Otherwise 4 MiB divided by the MTU, but at most 4,096. That is 1,024 for an MTU of 4 KiB.
	//
	// The default is then lowered, though not below 16, until the buffers fit in 1/64 of the memory
	// limit (see [Config]).
	RecvDepth int
	// MailboxSize is how many datagrams may wait for OnDatagram. Any more are dropped and counted.
	// By default a datagram is dropped only if 4,096 datagrams wait and they also take 8 MiB, where
	// each counts as its size plus 256 bytes.
	MailboxSize int
	// SendDepth is how many datagrams the device holds at once: 64 by default. Any more wait in the
	// send queue.
	SendDepth int
	// InlineSize is the largest datagram that is sent without a buffer: 64 bytes by default.
	InlineSize int
	// HighWater is the number of bytes in the send queue at which Send gives [ErrWouldBlock]:
	// 256 KiB by default.
	HighWater int
	// MaxHandles is the most address handles that an endpoint keeps: 1,024 by default. It needs one
	// for each address that it sends to, and at the limit it replaces the least recently used. The
	// handles of the groups that it has joined do not count.
	MaxHandles int

	// HandshakeTimeout bounds a dial or a Resolve: 30 s by default.
	HandshakeTimeout time.Duration
	// IdleTimeout gracefully closes an endpoint that has neither sent nor received a datagram for
	// that long. There is none by default.
	IdleTimeout time.Duration
	// CloseTimeout ends a graceful close that has made no progress for that long: 10 s by default.
	CloseTimeout time.Duration

	// TOS is the IP type of service, or InfiniBand's traffic class.
	TOS uint8
}

const (
	largestMailboxSize = 1 << 24
	// defaultMailboxBytes is as much as the embedded provider's socket may hold, so that the inbox
	// drops nothing that a socket would have kept.
	defaultMailboxBytes = 8 << 20
)

// endpointSettings is a validated EndpointConfig with its defaults filled in, and the handler. All
// endpoints of one listener share it.
type endpointSettings struct {
	EndpointConfig
	EndpointHandler
	// An inbox that holds fewer bytes than minInboxBytes is not full, whatever MailboxSize says.
	minInboxBytes int
	namespace     *sharedNamespace
}

// newEndpointSettings checks a config, and notes the calling thread's network namespace. If it
// succeeds, the caller must release that namespace.
func newEndpointSettings(config EndpointConfig, handler EndpointHandler) (*endpointSettings, error) {
	s := &endpointSettings{EndpointConfig: config, EndpointHandler: handler}
	s.fillDefaults()
	if err := s.validate(); err != nil {
		return nil, err
	}
	namespace, err := callersNamespace()
	if err != nil {
		return nil, err
	}
	s.namespace = namespace
	return s, nil
}

// fillDefaults leaves out the sizes of the QP's queues, which fitTo chooses for each device.
func (s *endpointSettings) fillDefaults() {
	s.LocalAddr = s.LocalAddr.Unmap()
	s.Space = cmp.Or(s.Space, cmevents.SpaceUDP)
	s.PrivateData = bytes.Clone(s.PrivateData)
	s.MaxEndpoints = orNone(s.MaxEndpoints, 4096)
	if s.MailboxSize == 0 {
		s.MailboxSize = 4096
		// Only the default has a floor in bytes. A MailboxSize of the user's is exact.
		s.minInboxBytes = defaultMailboxBytes
	}
	s.HighWater = cmp.Or(s.HighWater, 256<<10)
	s.MaxHandles = cmp.Or(s.MaxHandles, 1024)
	s.HandshakeTimeout = orNone(s.HandshakeTimeout, 30*time.Second)
	s.IdleTimeout = orNone(s.IdleTimeout, 0)
	s.CloseTimeout = orNone(s.CloseTimeout, 10*time.Second)
}

func (s *endpointSettings) validate() error {
	err := errors.Join(
		within("Config.RecvDepth", s.RecvDepth, 0, math.MaxInt32),
		within("Config.MailboxSize", s.MailboxSize, 0, largestMailboxSize),
		within("Config.SendDepth", s.SendDepth, 0, math.MaxInt32),
		within("Config.HighWater", s.HighWater, 0, math.MaxInt/8),
		within("Config.MaxHandles", s.MaxHandles, 0, math.MaxInt32),
	)
	if s.Space != cmevents.SpaceUDP && s.Space != cmevents.SpaceIPoIB {
		err = errors.Join(err, errs.Invalid("Config.Space is %s; datagrams need SpaceUDP or SpaceIPoIB", s.Space))
	}
	return err
}
