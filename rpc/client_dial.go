package rpc

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/fallback"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file is a dialer, the goroutine that keeps a session open. It picks the server, backs off
// after failures, and moves between RDMA and the loop in ClientConfig.Fallback. A session is called
// retired once it takes no new calls, because it has failed, its server is leaving, or another
// session has replaced it.

const (
	minBackoff = 10 * time.Millisecond
	// When a name has several IP addresses, the dial of each later address begins nextAddressDelay
	// after the previous dial began, or sooner if a dial fails.
	nextAddressDelay = time.Second
	// rdmaBackoffFactor multiplies MaxBackoff for the RDMA dials of a client that has a session on
	// its fallback loop, and so is in less of a hurry.
	rdmaBackoffFactor = 10
)

type (
	sessionRace      = fallback.Race[*clientSession]
	sessionCandidate = fallback.Candidate[*clientSession]
)

// dialTarget is one IP address, and the loop from which to dial it.
type dialTarget struct {
	loop *loop.Loop
	addr netip.AddrPort
}

// dialer keeps one session to one of some servers.
type dialer struct {
	client *Client
	// ctx ends when the session is no longer wanted.
	ctx context.Context

	// The client's lock guards the remaining fields. hasFailed is set once all the servers have
	// been tried in vain since the last session. refusal is then the error of one that gave
	// ErrRefused in the latest round, if any did, and newRefusal is that of the present round.
	hasFailed           bool
	refusal, newRefusal error
}

// newDialer returns a dialer, on which the caller must call stayConnected or leave.
func (c *Client) newDialer(ctx context.Context) *dialer {
	d := &dialer{client: c, ctx: ctx}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dialers[d] = struct{}{}
	return d
}

// stayConnected goes round the addresses until the dialer's context ends. It backs off whenever it
// has tried them all without finding a useful server. useServer says what counts as useful.
func (d *dialer) stayConnected(addresses ...string) {
	defer d.leave()
	names := make([]serverName, len(addresses))
	for i, address := range addresses {
		names[i].address = address
		defer names[i].awaitLookup()
	}
	backoff := minBackoff
	failures := 0
	for i := 0; d.ctx.Err() == nil; i++ {
		if d.useServer(&names[i%len(names)]) {
			backoff = minBackoff
			failures = 0
			continue
		}
		failures++
		if failures%len(names) == 0 {
			d.endFailedRound()
			backoff = min(backoff, d.client.config.MaxBackoff)
			sleepWithJitter(d.ctx, backoff)
			backoff *= 2
		}
	}
}

func (d *dialer) leave() {
	d.client.mu.Lock()
	defer d.client.mu.Unlock()
	delete(d.client.dialers, d)
	d.client.dismissIfRefusedLocked()
}

// endFailedRound lets calls fail if a server has refused the client, and no other is left to try.
func (d *dialer) endFailedRound() {
	d.client.mu.Lock()
	defer d.client.mu.Unlock()
	d.hasFailed = true
	d.refusal = d.newRefusal
	d.newRefusal = nil
	d.client.dismissIfRefusedLocked()
}

func (c *Client) dismissIfRefusedLocked() {
	if len(c.active) == 0 && c.refusalLocked() != nil {
		c.dismissWaitingLocked()
	}
}

// refusalLocked returns a server's refusal, if every server has been tried in vain.
func (c *Client) refusalLocked() (refusal error) {
	for d := range c.dialers {
		if !d.hasFailed {
			return nil
		}
		refusal = cmp.Or(refusal, d.refusal)
	}
	return refusal
}

// useServer connects to one of the servers behind a name, and waits until that session retires. It
// reports whether the server was useful, which means that it answered a call, or that the session
// lasted longer than MaxBackoff.
func (d *dialer) useServer(name *serverName) (useful bool) {
	c := d.client
	addrs, err := name.resolve(d.ctx, &c.config.Conn)
	if err != nil {
		c.dialFailed(c.loop, err, err) // The look-up's error is the only error so far.
		return false
	}
	race, targets := d.startRace(addrs)
	session, addr := d.awaitFirstSession(race, targets)
	if session == nil {
		race.End()
		return false
	}
	began := time.Now()
	d.use(session)
	if session.loop != c.loop {
		session = d.returnToRDMA(session, race, addr)
	}
	race.End() // The dials that lost must not go on for as long as the session lasts.
	<-session.retired
	useful = session.hasServed() || time.Since(began) > c.config.MaxBackoff
	name.recordUse(addr, useful)
	name.alternates = session.otherAddresses()
	return useful
}

// startRace begins to dial the addresses in order, each first by RDMA and then on the fallback
// loop. It also returns the target of each of the race's candidates, by the candidate's index.
func (d *dialer) startRace(addrs []netip.AddrPort) (*sessionRace, []dialTarget) {
	c := d.client
	var candidates []sessionCandidate
	var targets []dialTarget
	add := func(target dialTarget, delayAfterPrevious time.Duration) {
		candidate := c.candidateFor(target)
		candidate.Delay = delayAfterPrevious
		candidates = append(candidates, candidate)
		targets = append(targets, target)
	}
	for _, addr := range addrs {
		add(dialTarget{loop: c.loop, addr: addr}, nextAddressDelay)
		if usesFallback(c.loop, c.config.Fallback) {
			add(dialTarget{loop: c.config.Fallback, addr: addr}, c.config.FallbackDelay)
		}
	}
	// The race dials its first candidate at once, whatever that candidate's delay. It retires any
	// session that opens when it is no longer wanted.
	return fallback.Start(d.ctx, (*clientSession).retire, candidates...), targets
}

func (c *Client) candidateFor(target dialTarget) sessionCandidate {
	address := target.addr.String()
	return sessionCandidate{
		Server: address,
		Dial: func(ctx context.Context) (*clientSession, error) {
			return c.openSession(ctx, target.loop, address)
		},
	}
}

// awaitFirstSession returns the race's winner and its address, or nil if every dial fails.
func (d *dialer) awaitFirstSession(race *sessionRace, targets []dialTarget) (*clientSession, netip.AddrPort) {
	c := d.client
	remedies := fallback.Remedies{ClientLacksDevice: "set ServerConfig.Fallback on the server"}
	if c.config.Fallback == nil {
		remedies.ServerLacksDevice = "set ClientConfig.Fallback"
	}
	var failures error
	for {
		dial, ok := race.Next()
		if !ok {
			return nil, netip.AddrPort{}
		}
		target := targets[dial.Index]
		if dial.Err == nil {
			return dial.Conn, target.addr
		}
		failures = errors.Join(failures, remedies.Suggest(c.loop.Provider(), dial.Err))
		c.dialFailed(target.loop, dial.Err, failures)
		if errors.Is(dial.Err, ErrRefused) {
			c.mu.Lock()
			d.newRefusal = dial.Err
			c.mu.Unlock()
		}
	}
}

// returnToRDMA keeps dialling addr by RDMA for as long as current, a session on the fallback loop,
// takes calls. It begins with the dials that race still has under way. It returns the RDMA session
// that took over, or current if that retired first.
func (d *dialer) returnToRDMA(current *clientSession, race *sessionRace, addr netip.AddrPort) *clientSession {
	c := d.client
	for backoff := minBackoff; ; backoff *= 2 {
		if next := c.awaitRDMASession(race, current.retired); next != nil {
			d.use(next)
			// The old session is retired even if the new one has failed meanwhile. useServer
			// watches only the new one from here on, and will then dial afresh.
			current.retire()
			return next
		}
		backoff = min(backoff, rdmaBackoffFactor*c.config.MaxBackoff)
		select {
		case <-current.retired:
			return current
		case <-time.After(backoff):
		}
		overRDMA := c.candidateFor(dialTarget{loop: c.loop, addr: addr})
		race = fallback.Start(d.ctx, (*clientSession).retire, overRDMA)
	}
}

// awaitRDMASession returns the race's first session on the client's own loop, and ends the race. It
// returns nil if no dial gives one, or when stop is closed.
func (c *Client) awaitRDMASession(race *sessionRace, stop <-chan struct{}) *clientSession {
	defer race.End()
	for {
		dial, ok := race.NextUnless(stop)
		switch {
		case !ok:
			return nil
		case dial.Err != nil:
			// The client has a session, so no call is waiting to hear of this failure.
			c.counts.failedDials.Add(1)
		case dial.Conn.loop == c.loop:
			return dial.Conn
		default:
			// This is a second session on the fallback loop, and the client already has one.
			dial.Conn.retire()
		}
	}
}

// use sends new calls to s, unless it has already retired or is no longer wanted.
func (d *dialer) use(s *clientSession) {
	c := d.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.notices.waiting != nil {
		go s.deliverNotices()
	}
	if d.ctx.Err() != nil || s.isRetired() {
		s.retireLocked()
		return
	}
	c.counts.sessions.Add(1)
	if s.loop != c.loop {
		c.counts.fallbacks.Add(1)
	}
	d.hasFailed = false
	d.newRefusal = nil
	s.stopWatching = context.AfterFunc(d.ctx, s.retire)
	if s.hasRails() {
		c.running.Go(s.keepRails)
	}
	c.activateLocked(s)
}

// dialFailed records that a dial from the given loop has failed with err. allErrs joins the errors
// of every dial to this name so far, and is what a call that gives up waiting reports. The client
// fails for good in two cases that no later dial can mend: its loop is shutting down, or a dial
// from that loop has found a setting to be out of range.
func (c *Client) dialFailed(from *loop.Loop, err, allErrs error) {
	c.counts.failedDials.Add(1)
	c.mu.Lock()
	c.dialErr = allErrs
	c.mu.Unlock()
	select {
	case <-c.loop.Closing():
		c.fail(loop.ErrClosed)
	default:
		_, misconfigured := errors.AsType[*verbs.LimitError](err)
		if misconfigured && from == c.loop {
			c.fail(err)
		}
	}
}
