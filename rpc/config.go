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
	// Conn describes the connections. Each client has up to two or, if it has rails, one more than
	// ClientConfig.Rails.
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

	// Admit, if set, decides once for each session whether it may make calls. It runs on a
	// goroutine of its own, before any handler of that session, and may block. credential is what
	// ClientConfig.Credential gave, or is empty, and is Admit's to keep. An error refuses the
	// session, and reaches the client as that of [Call.Fail] would. So does a panic, as CodePanic.
	//
	// A session that has not been admitted within Conn.HandshakeTimeout is refused. Admit should
	// return when the session's context ends, since the server keeps the session until it does.
	Admit func(session *Session, credential []byte) error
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
	// Spread keeps a session to every address, and to every IP address of a name, and gives each
	// call to a session that has few unanswered calls. Without it the client uses one server at a
	// time.
	Spread bool
	// Rails is the most pairs of ports over which a session moves its offers, up to [MaxRails].
	// From 2 on, the client asks the server for its addresses and dials them, and the session
	// outlives the failure of any connection but its last. No two rails share a port at either end.
	Rails int
	// MaxAsync is the most calls of [Client.Go] that may be unfinished: 16,384 by default.
	MaxAsync int
	// ShareRegionKeys applies when a call offers part of a region that has remote rights. The
	// server is then given the region's own key, which saves the call a registration or a copy.
	// That key opens the whole region, with all its rights, to every peer of the client's loop for
	// as long as the region is registered. Set this only if you trust all those peers.
	ShareRegionKeys bool

	// Credential, if set, is called for each new session with a server that has
	// ServerConfig.Admit, and returns up to [MaxCredential] bytes for it. They are not encrypted.
	// An error fails that dial. It may run on several goroutines at once, and must return when ctx
	// ends.
	Credential func(ctx context.Context, server Peer) ([]byte, error)
	// OnNotice, if set, gets what a server gives to [Session.Notify]. The bytes are its to keep.
	// Each session calls it on a goroutine of its own, once for each notice and in their order. It
	// may block and make calls, and meanwhile only that session's later notices wait.
	OnNotice func(server Peer, notice []byte)
	// OnSessionEnd, if set, runs after a session's last OnNotice, on the same goroutine. Notices
	// that were still on their way are lost. cause is nil if the session ended gracefully.
	// [Client.Close] waits for neither of these two callbacks.
	OnSessionEnd func(server Peer, cause error)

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
	// defaultConnTimeout repeats the default of qpactor.Config's StallTimeout and HandshakeTimeout.
	defaultConnTimeout = 30 * time.Second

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
		c.checkRails(),
	)
}

func (c *ClientConfig) checkRails() error {
	if c.Rails > 1 && !canHaveRails(&c.Conn) {
		return checkRange("Conn.MaxMessageSize, with Rails,", c.Conn.MaxMessageSize, railsMessageLimit, math.MaxInt)
	}
	return checkRange("ClientConfig.Rails", c.Rails, 0, MaxRails)
}

// canHaveRails reports whether the connections take the messages that rails need.
func canHaveRails(config *qpactor.Config) bool {
	return config.MaxMessageSize == 0 || config.MaxMessageSize >= railsMessageLimit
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

// inEffect returns the limit that a StallTimeout or a HandshakeTimeout stands for. A negative
// value, which means no timeout, becomes the longest duration.
func inEffect(timeout time.Duration) time.Duration {
	if timeout < 0 {
		return math.MaxInt64
	}
	return cmp.Or(timeout, defaultConnTimeout)
}

// usesFallback reports whether there is a fallback loop, on another provider than the main loop
// has. On a host with no device, both loops are on the embedded provider.
func usesFallback(main, fallback *loop.Loop) bool {
	return fallback != nil && fallback.Provider().Name() != main.Provider().Name()
}
