package rpc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/loop"
)

// closeGrace is how long Close lets a connection end gracefully before it aborts it.
const closeGrace = time.Second

// Client makes calls to one server at a time, or with ClientConfig.Spread to all of them. It dials
// in the background, and when its server leaves or fails it goes on to the next of its addresses.
// Any goroutine may call any method.
type Client struct {
	config    ClientConfig
	loop      *loop.Loop
	addresses []string
	// namespace is the Linux network namespace of NewClient's caller. The client keeps it open, so
	// that the goroutines that dial later can enter it.
	namespace *netns.Namespace
	counts    clientCounts
	// lifetime ends when the client is closed or has failed for good.
	lifetime    context.Context
	endLifetime context.CancelFunc
	// running counts what Close waits for: the goroutines that dial, the sessions, and the offers
	// that have not been returned.
	running sync.WaitGroup

	// mu guards the fields below, every session, and every attempt that waits for a slot or has
	// one. client_queue.go says what a slot is.
	mu       sync.Mutex
	sessions map[*clientSession]struct{}
	// active holds the sessions that take new calls, oldest first. Each dialer has at most one.
	active  []*clientSession
	dialers map[*dialer]struct{}
	waiting waitQueue
	// dialErr says why there is no active session.
	dialErr error
	// fatalErr says why there will never be a session again. Once set, it does not change.
	fatalErr error
}

// NewClient returns at once, and begins to dial the addresses: one after another or, with
// ClientConfig.Spread, all together. Each is a "host:port". Calls wait for a connection until their
// context ends. Every dial is made in the network namespace of the calling thread. Close the client
// before you shut down its loop.
func NewClient(l *loop.Loop, config ClientConfig, addresses ...string) (*Client, error) {
	configErr := config.normalize()
	if err := errors.Join(configErr, checkAddresses(addresses)); err != nil {
		return nil, fmt.Errorf("make rpc client: %w", err)
	}
	namespace, err := netns.OfCaller()
	if err != nil {
		return nil, fmt.Errorf("make rpc client: %w", err)
	}
	c := &Client{
		config:    config,
		loop:      l,
		addresses: slices.Clone(addresses),
		namespace: namespace,
		sessions:  map[*clientSession]struct{}{},
		dialers:   map[*dialer]struct{}{},
	}
	c.lifetime, c.endLifetime = context.WithCancel(context.Background())
	c.running.Go(c.dialUntilClosed)
	return c, nil
}

func (c *Client) dialUntilClosed() {
	// The dials end only when the client will open no more sessions, so the namespace in which they
	// are made can be let go then.
	defer c.namespace.Close()
	if c.config.Spread {
		c.spreadOverAll()
	} else {
		c.newDialer(c.lifetime).stayConnected(c.addresses...)
	}
}

func checkAddresses(addresses []string) error {
	if len(addresses) == 0 {
		return errors.New("no address was given")
	}
	var malformed []error
	for _, address := range addresses {
		if _, _, err := net.SplitHostPort(address); err != nil {
			malformed = append(malformed, err)
		}
	}
	return errors.Join(malformed...)
}

// Peer returns the server that new calls go to or, with ClientConfig.Spread, the one that has been
// connected for longest. It reports false while no server is connected.
func (c *Client) Peer() (_ Peer, connected bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.active) == 0 {
		return Peer{}, false
	}
	return c.active[0].peer, true
}

// Peers returns all the servers that new calls go to, in the order in which they were connected.
// The slice is the caller's.
func (c *Client) Peers() (peers []Peer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.active {
		peers = append(peers, s.peer)
	}
	return peers
}

// Close fails the unfinished calls with [ErrClosed], and waits until the connections have ended.
// After that, no server can touch any memory that was offered.
//
// A callback of an Inline loop cannot wait, so there Close returns an error at once, and the client
// finishes closing in the background.
func (c *Client) Close() error {
	c.fail(ErrClosed)
	c.closeSessions()
	if err := c.loop.MayWait(); err != nil {
		go c.awaitSessions()
		return fmt.Errorf("close rpc client: begun, but %w", err)
	}
	c.awaitSessions()
	return nil
}

// fail stops dialling for good. It fails the calls that wait for a slot, and all later calls.
func (c *Client) fail(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fatalErr == nil {
		c.fatalErr = cause
	}
	c.endLifetime()
	c.dismissWaitingLocked()
}

// closeSessions aborts the sessions that have unanswered calls, and closes the others gracefully.
func (c *Client) closeSessions() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for s := range c.sessions {
		if len(s.calls) > 0 {
			s.endLocked(ErrClosed)
		} else {
			s.retireLocked()
		}
	}
}

// awaitSessions waits for everything that running counts. It aborts the sessions that are left
// after closeGrace.
func (c *Client) awaitSessions() {
	limit := time.AfterFunc(closeGrace, c.abortSessions)
	defer limit.Stop()
	c.running.Wait()
}

func (c *Client) abortSessions() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for s := range c.sessions {
		s.endLocked(ErrClosed)
	}
}
