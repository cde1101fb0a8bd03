package qpactor

import (
	"bytes"
	"cmp"
	"errors"
	"math"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// MaxPrivateData is the most private data that a managed connection's request, acceptance or
// rejection carries: 32 bytes. A raw connection has the transport's limits, which on InfiniBand and
// RoCE are 56, 196 and 148 bytes.
const MaxPrivateData = wire.MaxUserData

// Config describes connections. The zero value works.
//
// In each field, zero stands for the default. For a timeout, and for MaxConns, MaxHalfOpen,
// InlineSize, ReadDepth, SharedRecvDepth and RetryCount, a negative number stands for none. A
// default shrinks to fit the device, but a number of your own that does not fit gives a
// [*verbs.LimitError]. A dial ignores the fields that are for a listener, and a listener those that
// are for a dial.
//
// Some defaults depend on the memory limit. That is loop.Config.MemoryLimit or, on a device that
// pins memory, seven eighths of the process's locked-memory limit if that is lower.
type Config struct {
	// Raw adds no byte to a message, so that the peer can be any verbs program. It gives up
	// credits, messages larger than RecvSize, keepalive, and telling a peer's close from its crash.
	// By default connections are managed, and need rdmaloop at both ends.
	Raw bool
	// Inline promises that this connection's callbacks never block. They then do not count against
	// loop.Config.Workers, and go on while all workers are busy. They run on the goroutine that
	// polls or, while they are slow, on a goroutine of their own. A callback that blocks after all
	// delays the loop by up to 5 ms each time. A callback may still make a call that waits, such as
	// Read, which only loop.Config.Inline forbids.
	Inline bool
	// PrivateData goes to the peer with a dial, or with a listener's acceptance if its handler has
	// no OnRequest.
	PrivateData []byte
	// RefusalData is the private data with which a raw listener refuses a peer at a limit, for want
	// of memory or QPs, or while it shuts down. A managed listener sends its reason instead.
	RefusalData []byte
	// LocalAddr is the address to dial from, and so picks the device.
	LocalAddr netip.Addr
	// Family restricts a dial or a listener to IPv4 or IPv6, as "tcp4" and "tcp6" do in package
	// net.
	Family cmevents.Family

	// MaxMessageSize is the size of the largest message that is sent or received. It is 64 MiB by
	// default, and at most 1 GiB. On a managed connection the lower of the two ends' values holds
	// in both directions.
	MaxMessageSize int
	// RecvSize is the size of a receive buffer.
	//
	// A raw connection can receive no larger message. Its default is 4 KiB.
	//
	// A managed connection splits larger messages into frames. Its default depends on the memory
	// limit, and on whether it shares a receive queue (see SharedRecvDepth):
	//
	//   - 32 KiB if it shares one, and the limit is at least 128 MiB.
	//   - 1 KiB if it shares none, and the limit is under 64 MiB.
	//   - 8 KiB otherwise.
	RecvSize int
	// RecvDepth is how many frames the peer may send ahead of the handler.
	//
	// On a raw connection a frame is one message, and the default is 16.
	//
	// On a managed connection a frame is one message, part of a long one, or up to 256 small ones.
	// The default follows the same cases as that of RecvSize, even if you set RecvSize:
	//
	//   - 64 if the connection shares a receive queue, the memory limit is at least 128 MiB, and
	//     MaxMessageSize is at least 1 MiB.
	//   - 8 if it shares none, and the limit is under 64 MiB.
	//   - 32 otherwise.
	RecvDepth int
	// SharedRecvDepth is the most buffers in the receive queue that a loop's managed connections
	// share on a device. The default is 1,023, or fewer if those would take more than 64 MiB or a
	// quarter of the memory limit.
	//
	// Each connection has a receive queue of its own instead if SharedRecvDepth is negative, if the
	// device has no shared queues, or if the device does not make a sender wait for a receive, as
	// on kernel iWARP.
	SharedRecvDepth int
	// SendDepth is how many requests the device holds at once. The default is 32, or 128 for a
	// managed connection on the embedded provider. Further requests wait in the connection's send
	// queue, which HighWater bounds.
	SendDepth int
	// InlineSize is the size of the largest request that is sent without a buffer. The default is
	// 80 bytes.
	InlineSize int
	// ReadDepth is how many READs and atomics each side serves, and issues, at once. The default is
	// 16, or 128 for a managed connection on the embedded provider. This side issues fewer if the
	// peer serves fewer. Further READs and atomics wait in the send queue.
	ReadDepth int
	// TransferWindow is how many bytes of READs and WRITEs the device has at once. Pings and later
	// messages wait behind those. By default it follows the path: it is what the path delivers in
	// two round trips, from 2 MiB to 256 MiB. SendDepth and ReadDepth apply too, so raise those for
	// small blocks on a long path.
	TransferWindow int
	// HighWater is the number of bytes in the send queue at which Send gives [ErrWouldBlock]. The
	// default is 1 MiB. A message counts as its bytes and 64 more. An operation counts as 64 for
	// each segment, whatever its length. See [Conn.Send] for a handler's replies.
	HighWater int

	// HandshakeTimeout bounds a dial, including the look-up of its host name. On a listener it
	// bounds the time from a peer's request until the connection has opened. The default is 30 s.
	HandshakeTimeout time.Duration
	// PeerTimeout is the time within which a managed connection finds that its peer is dead or
	// frozen. The default is 30 s. A peer that has been silent for a third of it is pinged.
	PeerTimeout time.Duration
	// IdleTimeout gracefully closes a connection that has moved no message for that long. There is
	// none by default.
	IdleTimeout time.Duration
	// StallTimeout ends a connection that has been stuck for that long in one of these ways:
	//
	//   - Its replies exceed HighWater, and the peer takes none of them.
	//   - It cannot send, because no more memory can be registered.
	//   - The peer is in the middle of a message and is free to go on, but sends nothing.
	//
	// The default is 30 s.
	StallTimeout time.Duration
	// CloseTimeout ends a graceful close that has made no progress for that long. The default is
	// 10 s.
	CloseTimeout time.Duration

	// MaxConns is the most connections that a listener holds, whether open or not. By default a
	// listener has no fixed limit, and refuses a peer only to keep these reserves for the rest of
	// the process:
	//
	//   - An eighth of each device's QPs.
	//   - Half of the process's memory.
	//   - On the embedded provider, a quarter of the process's descriptors, or 2,048 if that is
	//     less.
	//
	// The reserves of QPs and memory count the connections of all listeners that use the default. A
	// listener that sets MaxConns keeps no reserves, and the other listeners still keep theirs.
	MaxConns int
	// MaxHalfOpen is the most connections of a listener that have not opened yet. The default is
	// 4,096.
	MaxHalfOpen int

	// TOS is the IP type of service, or InfiniBand's traffic class. A dialler's value holds for
	// both ends, unless the listener has its own.
	TOS uint8
	// ACKTimeout is how long a packet waits for its acknowledgement. It is rounded up to 4.096 µs
	// times a power of two. By default the path decides. On RoCE, a listener that sets no
	// ACKTimeout uses the dialler's value for that connection, as far as the devices allow. iWARP
	// ignores ACKTimeout.
	ACKTimeout time.Duration
	// RetryCount is how often a packet that gets no acknowledgement is sent again. The default is
	// 6, and the most is 7. The dialler's value holds for both ends.
	RetryCount int
}

// settings is a Config that has been checked and given its defaults, together with the handler. In
// settings, a timeout or a MaxHalfOpen of 0 means none. The connections of a listener share their
// settings.
type settings struct {
	Config
	Handler
}

func newSettings(c Config, h Handler) (*settings, error) {
	if err := c.check(); err != nil {
		return nil, err
	}
	c.PrivateData = bytes.Clone(c.PrivateData)
	c.RefusalData = bytes.Clone(c.RefusalData)
	c.MaxMessageSize = cmp.Or(c.MaxMessageSize, 64<<20)
	c.HighWater = cmp.Or(c.HighWater, 1<<20)
	c.HandshakeTimeout = orNone(c.HandshakeTimeout, 30*time.Second)
	c.PeerTimeout = orNone(c.PeerTimeout, 30*time.Second)
	c.IdleTimeout = orNone(c.IdleTimeout, 0)
	c.StallTimeout = orNone(c.StallTimeout, 30*time.Second)
	c.CloseTimeout = orNone(c.CloseTimeout, 10*time.Second)
	c.MaxHalfOpen = orNone(c.MaxHalfOpen, 4096)
	if c.Raw {
		// A raw connection has no pings with which to tell a quiet peer from a dead one.
		c.PeerTimeout = 0
	}
	return &settings{Config: c, Handler: h}, nil
}

// check finds the values that no device could take. Those that depend on the device are in fitTo.
func (c *Config) check() error {
	err := errors.Join(
		within("Config.MaxMessageSize", c.MaxMessageSize, 0, bufpool.MaxSize),
		within("Config.RecvSize", c.RecvSize, 0, bufpool.MaxSize),
		within("Config.RecvDepth", c.RecvDepth, 0, wire.MaxWindow),
		within("Config.SendDepth", c.SendDepth, 0, math.MaxInt32),
		within("Config.TransferWindow", c.TransferWindow, 0, math.MaxInt32),
		within("Config.HighWater", c.HighWater, 0, math.MaxInt/8),
		within("Config.ReadDepth", c.ReadDepth, math.MinInt, math.MaxUint8-1),
		within("Config.RetryCount", c.RetryCount, math.MinInt, 7),
	)
	if c.Raw {
		return err
	}
	err = errors.Join(err, checkManagedData("the length of Config.PrivateData", c.PrivateData))
	if c.RecvSize > 0 {
		err = errors.Join(err, within("Config.RecvSize", c.RecvSize, wire.MinFrameSize, bufpool.MaxSize))
	}
	return err
}

func checkManagedData(field string, data []byte) error {
	return checkDataLength(field, data, MaxPrivateData, "a managed connection")
}
