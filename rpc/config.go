package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// ServerConfig describes a [Server]. The zero value works.
type ServerConfig struct {
	// Conn describes the connections, of which a client has up to two. Raw, PrivateData and IdleTimeout
	// are refused, and so is a MaxMessageSize under 32. They are always Inline, and so need none of the loop's workers.
	Conn qpactor.Config
	// Fallback is a loop on the embedded provider, which stays yours to shut down. With
	// it the server also listens there, on the same port, for hosts that have no device.
	Fallback *loop.Loop

	// MaxClientCalls is the most requests that one client has unanswered: 256 by default. Its further calls wait.
	MaxClientCalls int
	// MaxClientBytes is the most bytes in those of them that exceed 64 KiB, though one always fits: 64 MiB by
	// default. While as many bytes of replies wait for the client to take them, none of its requests starts.
	MaxClientBytes int
	// MaxCalls is the most unanswered requests of all clients: 16,384 by default. More are refused unstarted, and sent again.
	MaxCalls int
	// MaxBytes is to the server what MaxClientBytes is to a client: 1 GiB by default.
	MaxBytes int

	// Hook runs before each handler, on its goroutine, and returns the handler's context.
	// If it answers the call, the handler does not run. Unless finish is nil, that runs once the call
	// is answered and its handler has returned, with the failure or with why the reply was not sent.
	Hook func(ctx context.Context, call *Call) (_ context.Context, finish func(error))
	// Logger hears of panics in handlers. Without one they go to standard error.
	Logger *zap.Logger
}

// ClientConfig describes a [Client]. The zero value works.
type ClientConfig struct {
	// Conn is as in [ServerConfig]. Its HandshakeTimeout, which bounds the
	// wait for a look-up and the dial of each IP address, is 5 s by default.
	Conn qpactor.Config
	// Fallback is a loop on the embedded provider, which stays yours to shut down. It dials
	// too once RDMA has failed or has had FallbackDelay. The client keeps trying RDMA meanwhile, which takes over when it opens.
	Fallback *loop.Loop
	// FallbackDelay is 200 ms by default.
	FallbackDelay time.Duration
	// MaxBackoff is the longest pause between rounds of dials: 1 s by default. The first is 10 ms.
	MaxBackoff time.Duration
	// MaxAsync is the most calls of [Client.Go] that are unfinished: 16,384 by default.
	MaxAsync int
	// ShareRegionKeys offers a part of a region that has remote rights under the region's own key, which
	// spares each call a registration or a copy. That key opens the whole region, with all its rights, to
	// every peer of the client's loop for as long as it is registered. Set it only if you trust them all.
	ShareRegionKeys bool

	// Hook runs before each call, once however often that is sent, and may change
	// the request, as by setting its Meta. Unless finish is nil, that gets the call's error.
	Hook func(ctx context.Context, request *Request) (finish func(error))
}

// Peer describes the other end of a session, and the way to it.
type Peer struct {
	// Addr is that of the session's first connection, whichever one a call takes.
	Addr netip.AddrPort
	// Provider is this end's RDMA stack.
	Provider verbs.ProviderName
	// Fallback is set if the connection is on the config's Fallback loop.
	Fallback bool
}

func peerOf(q *qpactor.Conn, fallback *loop.Loop) Peer {
	return Peer{q.RemoteAddr(), q.Loop().Provider().Name(), q.Loop() == fallback}
}

// fill gives a setting its default, or checks its range.
func fill[N int | time.Duration](field string, value *N, byDefault, most N) error {
	*value = cmp.Or(*value, byDefault)
	if limit := min(max(*value, 1), most); limit != *value {
		return &verbs.LimitError{Field: field, Value: int64(*value), Limit: int64(limit), Of: "package rpc"}
	}
	return nil
}

func checkConn(config qpactor.Config) error {
	if config.Raw || len(config.PrivateData) > 0 || config.IdleTimeout > 0 {
		return fmt.Errorf("leave Raw, PrivateData and IdleTimeout of Conn unset, since rpc manages its connections: %w", errors.ErrUnsupported)
	}
	if size := config.MaxMessageSize; size != 0 && size < leastMessageLimit {
		return &verbs.LimitError{Field: "Conn.MaxMessageSize", Value: int64(size), Limit: leastMessageLimit, Of: "package rpc"}
	}
	return nil
}

// stallTimeout returns config's, with its default, and with none as the longest there is.
func stallTimeout(config *qpactor.Config) time.Duration {
	if config.StallTimeout < 0 {
		return math.MaxInt64
	}
	return cmp.Or(config.StallTimeout, 30*time.Second)
}

func (c *ServerConfig) fill() error {
	c.Conn.Inline = true
	return errors.Join(checkConn(c.Conn),
		fill("ServerConfig.MaxClientCalls", &c.MaxClientCalls, 256, 1<<20),
		fill("ServerConfig.MaxClientBytes", &c.MaxClientBytes, 64<<20, math.MaxInt32),
		fill("ServerConfig.MaxCalls", &c.MaxCalls, 16384, math.MaxInt),
		fill("ServerConfig.MaxBytes", &c.MaxBytes, 1<<30, math.MaxInt))
}

func (c *ClientConfig) fill() error {
	c.Conn.Inline = true
	c.Conn.HandshakeTimeout = cmp.Or(c.Conn.HandshakeTimeout, 5*time.Second)
	return errors.Join(checkConn(c.Conn),
		fill("ClientConfig.FallbackDelay", &c.FallbackDelay, 200*time.Millisecond, 24*time.Hour),
		fill("ClientConfig.MaxBackoff", &c.MaxBackoff, time.Second, 24*time.Hour),
		fill("ClientConfig.MaxAsync", &c.MaxAsync, 16384, math.MaxInt))
}

// differs reports whether fallback is another way than l. On a host without a device it is not.
func differs(fallback, l *loop.Loop) bool {
	return fallback != nil && fallback.Provider().Name() != l.Provider().Name()
}
