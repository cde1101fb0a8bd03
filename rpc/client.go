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

// closeGrace is how long Close lets a connection end gracefully.
const closeGrace = time.Second

// Client makes calls to one server at a time. It dials in the background, and
// when that server leaves or fails it goes on to the next of its addresses.
type Client struct {
	config    ClientConfig
	loop      *loop.Loop
	addresses []string
	// namespace is the network namespace of NewClient's caller, in which every dial is made.
	namespace *netns.Namespace
	counts    clientCounts
	// open ends with Close. running counts the goroutine that dials, the sessions, and the offers that are lent.
	open    context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	// mu also guards the sessions, and the attempts that they or waiting hold.
	mu       sync.Mutex
	sessions map[*clientSession]struct{}
	// current takes the new calls. It is nil between connections.
	current *clientSession
	waiting line
	// dialErr is why there is no current session, and fatal why there will never be one again.
	dialErr, fatal error
}

// NewClient returns at once, and begins to dial the addresses in turn, each a
// "host:port". Calls wait for a connection under their context. Close the client before its loop.
// Every dial is made in the network namespace of the calling thread.
func NewClient(l *loop.Loop, config ClientConfig, addresses ...string) (*Client, error) {
	err := config.fill()
	if len(addresses) == 0 {
		err = errors.Join(err, errors.New("no address was given"))
	}
	for _, address := range addresses {
		_, _, malformed := net.SplitHostPort(address)
		err = errors.Join(err, malformed)
	}
	if err != nil {
		return nil, fmt.Errorf("make rpc client: %w", err)
	}
	namespace, err := netns.OfCaller()
	if err != nil {
		return nil, fmt.Errorf("make rpc client: %w", err)
	}
	c := &Client{config: config, loop: l, namespace: namespace, addresses: slices.Clone(addresses), sessions: map[*clientSession]struct{}{}}
	c.open, c.stop = context.WithCancel(context.Background())
	c.running.Go(c.stayConnected)
	return c, nil
}

// Peer returns the server that new calls go to, or false between connections.
func (c *Client) Peer() (_ Peer, connected bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.current == nil {
		return Peer{}, false
	}
	return peerOf(c.current.conns[roleMain], c.config.Fallback), true
}

// Close fails the unfinished calls with [ErrClosed], and waits until the
// connections have ended. After that no server can touch what was offered.
//
// An inline callback cannot wait, and gets an error at once. The client then closes without it.
func (c *Client) Close() error {
	c.fail(ErrClosed)
	c.endSessions(func(s *clientSession) bool { return len(s.calls) > 0 })
	if err := c.loop.MayWait(); err != nil {
		go c.awaitSessions()
		return fmt.Errorf("close rpc client: begun, but %w", err)
	}
	c.awaitSessions()
	return nil
}

func (c *Client) awaitSessions() {
	limit := time.AfterFunc(closeGrace, func() { c.endSessions(func(*clientSession) bool { return true }) })
	defer limit.Stop()
	c.running.Wait()
}

// endSessions aborts those that abort picks. The others close when their calls are over.
func (c *Client) endSessions(abort func(*clientSession) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for s := range c.sessions {
		if abort(s) {
			s.endLocked(ErrClosed)
		} else {
			s.retireLocked()
		}
	}
}

// fail stops the dials for good, and fails the calls that wait and those to come.
func (c *Client) fail(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fatal == nil {
		c.fatal = cause
	}
	c.stop()
	c.waiting.serve(func(*attempt) bool { return true })
}

// place waits until a has a place in a session.
func (c *Client) place(ctx context.Context, a *attempt) error {
	if waits, err := c.placeOrQueue(a); !waits {
		return err
	}
	if !await(ctx, a.wake) {
		if err := c.stopWaiting(ctx, a); err != nil {
			return err
		}
		<-a.wake
	}
	if a.session == nil {
		// It was woken by fail, which set this first and for good.
		return c.fatal
	}
	return nil
}

func (c *Client) placeOrQueue(a *attempt) (waits bool, _ error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.fatal != nil {
		return false, c.fatal
	}
	if c.takeFreeLocked(a) {
		return false, nil
	}
	c.waiting.join(a)
	return true, nil
}

// placeIfFree is place without the wait.
func (c *Client) placeIfFree(a *attempt) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.fatal == nil && c.takeFreeLocked(a)
}

// takeFreeLocked gives a a place, if there is one that no earlier attempt waits for.
func (c *Client) takeFreeLocked(a *attempt) bool {
	return c.current != nil && c.waiting.queueFor(a).Len() == 0 && c.current.takeLocked(a)
}

// stopWaiting takes a out of the line and says what it waited for, or returns nil if its wait was
// over. Thousands of calls can give up at one moment, so the error is made outside the lock.
func (c *Client) stopWaiting(ctx context.Context, a *attempt) error {
	c.mu.Lock()
	queued, connected, dialErr := a.queued != nil, c.current != nil, c.dialErr
	if queued {
		c.waiting.leave(a)
		c.placeWaitingLocked()
	}
	c.mu.Unlock()
	switch err := whyEnded(ctx); {
	case !queued:
		return nil
	case connected:
		return fmt.Errorf("%w, while waiting for earlier calls to be answered (ServerConfig.MaxClientCalls and MaxClientBytes)", err)
	case dialErr != nil:
		return fmt.Errorf("%w, while waiting for a connection: %w", err, dialErr)
	default:
		return fmt.Errorf("%w, while waiting for a first connection to %q", err, c.addresses)
	}
}

func (c *Client) placeWaitingLocked() {
	if c.current != nil {
		c.waiting.serve(c.current.takeLocked)
	}
}
