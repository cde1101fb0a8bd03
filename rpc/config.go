package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// ServerConfig describes a [Server]. The zero value works.
type ServerConfig struct {
	// Conn describes the connections, of which each client has up to two.
	//
	// This package manages its connections itself, so setting Raw, PrivateData or IdleTimeout is an
	// error, as is a MaxMessageSize under 32. Conn.Inline is always on, so that the connections
	// need none of the loop's workers. That does not affect handlers, which may still block.
	Conn qpactor.Config
	// Fallback is a second loop, on the embedded provider (verbs.Soft). A loop on verbs.RDMACore is
	// an error here. The server also listens on this loop, at the same port, for clients on hosts
	// that have no device. The loop is unused if the main loop is on the embedded provider too. It
	// stays yours to shut down.
	//
	// The fallback loop still speaks iWARP, unlike rdmanet.Fallback, which uses plain TCP.
	Fallback *loop.Loop

	// MaxClientCalls is the most unanswered requests that one client may have: 256 by default. Its
	// further calls wait.
	MaxClientCalls int
	// MaxClientBytes limits two totals of each client separately: 64 MiB by default.
	//
	//   - Its unanswered requests that exceed 64 KiB. Further such calls wait at the client. A
	//     request that is alone always fits, however large it is.
	//   - Its replies that wait at the server because the client is slow to receive them. While
	//     they are at the limit, the server starts none of that client's requests.
	MaxClientBytes int
	// MaxCalls is the most unanswered requests of all clients together: 16,384 by default. The
	// server refuses further requests without starting them, and their clients send them again.
	MaxCalls int
	// MaxBytes limits the same two totals as MaxClientBytes, for all clients together: 1 GiB by
	// default. A request that would exceed it is refused, unless no other counts against it, and
	// the client sends that request again. While the waiting replies are at the limit, only clients
	// that have no reply waiting can start requests.
	MaxBytes int

	// Hook, if set, runs before each handler, on the handler's goroutine, and returns the handler's
	// context. If the hook answers the call, the handler does not run.
	//
	// finish may be nil. Otherwise it runs once the call is answered and the handler has returned.
	// It gets the error that the call failed with, or why the reply was not sent, or nil.
	Hook func(ctx context.Context, call *Call) (_ context.Context, finish func(error))
	// Logger gets the panics of handlers. Without one they go to standard error.
	Logger *zap.Logger
}

// ClientConfig describes a [Client]. The zero value works.
type ClientConfig struct {
	// Conn describes the connections, with the same restrictions as ServerConfig.Conn. Its
	// HandshakeTimeout is 5 s by default, and bounds both the wait for a look-up and the dial of
	// each IP address.
	Conn qpactor.Config
	// Fallback is a second loop, on the embedded provider (verbs.Soft). A loop on verbs.RDMACore is
	// an error here. The client also dials from this loop, once the RDMA dial has failed or
	// FallbackDelay has passed. While it uses this loop the client keeps dialling by RDMA, and
	// moves new calls to the first RDMA connection that opens. The loop is unused if the main loop
	// is on the embedded provider too. It stays yours to shut down.
	Fallback *loop.Loop
	// FallbackDelay is how long RDMA is dialled alone: 200 ms by default.
	FallbackDelay time.Duration
	// MaxBackoff is the longest pause that the client makes after all its addresses have failed: 1
	// s by default. The pause starts at 10 ms, and doubles each time.
	MaxBackoff time.Duration
	// MaxAsync is the most calls of [Client.Go] that may be unfinished: 16,384 by default.
	MaxAsync int
	// ShareRegionKeys applies when a call offers part of a region that has remote rights. The
	// server is then given the region's own key, which saves the call a registration or a copy.
	// That key opens the whole region, with all its rights, to every peer of the client's loop for
	// as long as the region is registered. Set this only if you trust all those peers.
	ShareRegionKeys bool

	// Hook, if set, runs once before each call, however often the request is then sent. It may
	// change the request, for example by setting its Meta. finish may be nil. Otherwise it gets the
	// call's error, which is nil after a reply.
	Hook func(ctx context.Context, request *Request) (finish func(error))
}

const (
	defaultMaxClientCalls   = 256
	defaultMaxClientBytes   = 64 << 20
	defaultMaxCalls         = 16384
	defaultMaxBytes         = 1 << 30
	defaultMaxAsync         = 16384
	defaultHandshakeTimeout = 5 * time.Second
	defaultFallbackDelay    = 200 * time.Millisecond
	defaultMaxBackoff       = time.Second
	// defaultStallTimeout repeats the default of qpactor.Config.StallTimeout.
	defaultStallTimeout = 30 * time.Second

	largestMaxClientCalls = 1 << 20
	longestDelay          = 24 * time.Hour
)

// normalize fills in the defaults, and returns an error for each setting that is not allowed.
func (c *ServerConfig) normalize() error {
	c.Conn.Inline = true
	c.MaxClientCalls = cmp.Or(c.MaxClientCalls, defaultMaxClientCalls)
	c.MaxClientBytes = cmp.Or(c.MaxClientBytes, defaultMaxClientBytes)
	c.MaxCalls = cmp.Or(c.MaxCalls, defaultMaxCalls)
	c.MaxBytes = cmp.Or(c.MaxBytes, defaultMaxBytes)
	return errors.Join(
		checkConn(c.Conn),
		checkFallback("ServerConfig.Fallback", c.Fallback),
		checkRange("ServerConfig.MaxClientCalls", c.MaxClientCalls, 1, largestMaxClientCalls),
		checkRange("ServerConfig.MaxClientBytes", c.MaxClientBytes, 1, math.MaxInt32),
		checkRange("ServerConfig.MaxCalls", c.MaxCalls, 1, math.MaxInt),
		checkRange("ServerConfig.MaxBytes", c.MaxBytes, 1, math.MaxInt),
	)
}

// normalize fills in the defaults, and returns an error for each setting that is not allowed.
func (c *ClientConfig) normalize() error {
	c.Conn.Inline = true
	c.Conn.HandshakeTimeout = cmp.Or(c.Conn.HandshakeTimeout, defaultHandshakeTimeout)
	c.FallbackDelay = cmp.Or(c.FallbackDelay, defaultFallbackDelay)
	c.MaxBackoff = cmp.Or(c.MaxBackoff, defaultMaxBackoff)
	c.MaxAsync = cmp.Or(c.MaxAsync, defaultMaxAsync)
	return errors.Join(
		checkConn(c.Conn),
		checkFallback("ClientConfig.Fallback", c.Fallback),
		checkRange("ClientConfig.FallbackDelay", c.FallbackDelay, 1, longestDelay),
		checkRange("ClientConfig.MaxBackoff", c.MaxBackoff, 1, longestDelay),
		checkRange("ClientConfig.MaxAsync", c.MaxAsync, 1, math.MaxInt),
	)
}

func checkConn(config qpactor.Config) error {
	if config.Raw || len(config.PrivateData) > 0 || config.IdleTimeout > 0 {
		return fmt.Errorf("leave Raw, PrivateData and IdleTimeout of Conn unset, "+
			"since rpc manages its connections: %w", errors.ErrUnsupported)
	}
	if config.MaxMessageSize == 0 {
		return nil
	}
	return checkRange("Conn.MaxMessageSize", config.MaxMessageSize, minMessageLimit, math.MaxInt)
}

// checkFallback refuses a fallback loop on the kernel's stack, which is what a loop with no
// Provider gets on a host with a device. Such a loop could reach no peer that lacks a device.
func checkFallback(field string, fallback *loop.Loop) error {
	if fallback == nil || fallback.Provider().Name() != verbs.RDMACore {
		return nil
	}
	return fmt.Errorf("%s is a loop on the kernel's RDMA stack; make it with loop.Config{Provider: verbs.Soft}: %w",
		field, errors.ErrUnsupported)
}

// checkRange returns a *verbs.LimitError unless value lies from least to most.
func checkRange[N int | time.Duration](field string, value, least, most N) error {
	return errs.WithinAs[verbs.LimitError](field, value, least, most, "package rpc")
}

// stallTimeout returns the StallTimeout that is in effect. A negative value, which means no
// timeout, becomes the longest duration.
func stallTimeout(config *qpactor.Config) time.Duration {
	if config.StallTimeout < 0 {
		return math.MaxInt64
	}
	return cmp.Or(config.StallTimeout, defaultStallTimeout)
}

// usesFallback reports whether there is a fallback loop, on another provider than the main loop
// has. On a host with no device, both loops are on the embedded provider.
func usesFallback(main, fallback *loop.Loop) bool {
	return fallback != nil && fallback.Provider().Name() != main.Provider().Name()
}
