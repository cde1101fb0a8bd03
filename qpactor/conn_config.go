package qpactor

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// MaxPrivateData is the most private data that a managed connection's request,
// acceptance or rejection carries: 32 bytes. A raw one has the transport's
// limits: on InfiniBand and RoCE 56, 196 and 148 bytes.
const MaxPrivateData = wire.MaxUserData

// Config describes connections. The zero value works. Zero stands for the default
// and, where a setting can be done without, a negative number for none. Defaults
// shrink to fit the device; a number of yours that does not fit is a [*verbs.LimitError].
type Config struct {
	// Raw adds no byte to a message, and so talks to any verbs program. It gives
	// up credits, messages larger than RecvSize, keepalive, and telling a peer's
	// close from its crash. By default connections are managed, and need rdmaloop at both ends.
	Raw bool
	// Inline promises that this connection's callbacks never block. They then take none of loop.Config.Workers, and go on
	// while all of those are busy. They run on the goroutine that polls or, while they are slow, on one of their own.
	// One that blocks after all delays the loop by up to 5 ms each time. Only the callbacks of an Inline loop are refused a wait.
	Inline bool
	// PrivateData goes to the peer with a dial, or with an acceptance that OnRequest did not make.
	PrivateData []byte
	// RefusalData is the private data with which a raw listener refuses a peer at a
	// limit, for want of memory or QPs, or while it shuts down. A managed one explains itself.
	RefusalData []byte
	// LocalAddr is the address to dial from, and so picks the device.
	LocalAddr netip.Addr
	// Family holds a dial's or a listener's address to IPv4 or to IPv6, as "tcp4" and "tcp6" do in package net.
	Family cmevents.Family

	// MaxMessageSize is the largest message sent or received: 64 MiB by default, at most 1 GiB.
	// The lower of a managed connection's two ends holds in both directions.
	MaxMessageSize int
	// RecvSize is the size of a receive buffer. On a raw connection that is the
	// largest message received, 4 KiB by default. A managed one splits larger messages. It has 8 KiB, or
	// 32 KiB with a shared receive queue if 128 MiB can be registered. If it has no shared queue and
	// under 64 MiB can be registered, its defaults drop to 1 KiB and a RecvDepth of 8.
	RecvSize int
	// RecvDepth is how many frames the peer may send ahead of the handler: 32, or 16 if raw. A raw frame is one message. A managed one is a
	// message, part of a long one, or up to 256 small ones. It is 64 where receives can have 32 KiB and MaxMessageSize is 1 MiB or more.
	RecvDepth int
	// SharedRecvDepth is the most buffers in the receive queue that a loop's
	// managed connections share on a device: 1,023 by default, or as many as fit a
	// quarter of the memory limit. With none, or on a device that does not wait
	// for a receive, each connection has its own.
	SharedRecvDepth int
	// SendDepth is how many requests the device holds at once: 32 by default. More wait in the send queue.
	SendDepth int
	// InlineSize is the largest request that is sent without a buffer: 80 bytes by default.
	InlineSize int
	// ReadDepth is how many READs and atomics each side serves and issues at
	// once: 16 by default. The peer may lower it, and more wait their turn.
	ReadDepth int
	// HighWater is the bytes in the send queue at which Send gives
	// [ErrWouldBlock]: 1 MiB by default. A message counts its bytes and 64 more, and an operation
	// 64 for each segment, whatever its length. See [Conn.Send] for a handler's replies.
	HighWater int

	// HandshakeTimeout bounds a dial with its look-up, and a request until it opens: 30 s by default.
	HandshakeTimeout time.Duration
	// PeerTimeout is the time within which a managed connection finds its peer
	// dead or frozen: 30 s by default. A peer silent for a third of it is pinged.
	PeerTimeout time.Duration
	// IdleTimeout gracefully closes a connection that has moved no message for that long. There is none by default.
	IdleTimeout time.Duration
	// StallTimeout ends a connection whose replies the peer has not taken, or
	// whose peer has left a message unfinished, for that long: 30 s by default.
	StallTimeout time.Duration
	// CloseTimeout ends a graceful close that has made no progress for that long: 10 s by default.
	CloseTimeout time.Duration

	// MaxConns is the most connections that a listener holds, open or not. By default the process's listeners
	// together stop where it has left a quarter of its descriptors (at most 2,048), an eighth of a device's QPs, or half of its memory.
	MaxConns int
	// MaxHalfOpen is the most of those that have not yet opened: 4,096 by default.
	MaxHalfOpen int

	// TOS is the IP type of service, or InfiniBand's traffic class. A dialler's holds for both ends, unless the listener has its own.
	TOS uint8
	// ACKTimeout is how long a packet waits for its acknowledgement, rounded up to 4.096 µs times a power of two. By
	// default the path decides. On RoCE a dialler's is also the acceptor's default, as far as the devices allow. iWARP ignores it.
	ACKTimeout time.Duration
	// RetryCount is how often an unanswered packet is resent, up to 7: 6 by default. The dialler's holds for both.
	RetryCount int
}

// settings is a validated Config with its defaults, and the handler. A listener's connections share one.
type settings struct {
	Config
	Handler
}

func newSettings(c Config, h Handler) (*settings, error) {
	err := errors.Join(
		within("MaxMessageSize", c.MaxMessageSize, 0, bufpool.MaxSize),
		within("RecvSize", c.RecvSize, 0, bufpool.MaxSize),
		within("RecvDepth", c.RecvDepth, 0, wire.MaxWindow),
		within("SendDepth", c.SendDepth, 0, math.MaxInt32),
		within("HighWater", c.HighWater, 0, math.MaxInt/8),
		within("ReadDepth", c.ReadDepth, math.MinInt, math.MaxUint8-1),
		within("RetryCount", c.RetryCount, math.MinInt, 7),
	)
	if !c.Raw {
		err = errors.Join(err, checkManagedData("Config.PrivateData", c.PrivateData))
		if c.RecvSize > 0 {
			err = errors.Join(err, within("RecvSize", c.RecvSize, wire.MinFrameSize, bufpool.MaxSize))
		}
	}
	if err != nil {
		return nil, err
	}
	c.PrivateData, c.RefusalData = bytes.Clone(c.PrivateData), bytes.Clone(c.RefusalData)
	c.MaxMessageSize = cmp.Or(c.MaxMessageSize, 64<<20)
	c.HighWater = cmp.Or(c.HighWater, 1<<20)
	c.HandshakeTimeout = orNone(c.HandshakeTimeout, 30*time.Second)
	c.PeerTimeout = orNone(c.PeerTimeout, 30*time.Second)
	c.IdleTimeout = orNone(c.IdleTimeout, 0)
	c.StallTimeout = orNone(c.StallTimeout, 30*time.Second)
	c.CloseTimeout = orNone(c.CloseTimeout, 10*time.Second)
	c.MaxHalfOpen = orNone(c.MaxHalfOpen, 4096)
	if c.Raw {
		c.PeerTimeout = 0
	}
	return &settings{c, h}, nil
}

// orNone turns zero into the default, and "none" into zero.
func orNone[T ~int | ~int64](value, byDefault T) T { return max(cmp.Or(value, byDefault), 0) }

func within(field string, value, least, most int) error {
	return errs.Within("Config."+field, value, least, most, "rdmaloop")
}

func checkManagedData(field string, data []byte) error {
	return checkDataLength(field, data, MaxPrivateData, "a managed connection")
}

func checkDataLength(field string, data []byte, limit int, of string) error {
	return errs.Within("the length of "+field, len(data), 0, limit, of)
}

func setTOS(id *cmevents.ID, tos uint8) error {
	if tos == 0 {
		return nil
	}
	return id.SetTOS(tos)
}

func setACKTimeout(id *cmevents.ID, timeout time.Duration) error {
	if timeout == 0 {
		return nil
	}
	// An exponent of 0 means no timeout at all.
	var exponent uint8
	if timeout > 0 {
		exponent = uint8(min(max(bits.Len64(uint64(timeout-1)/4096), 1), 31))
	}
	if err := id.SetACKTimeout(exponent); err != nil {
		return fmt.Errorf("Config.ACKTimeout: %w", err)
	}
	return nil
}
