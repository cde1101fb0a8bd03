package selftest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Config describes a run.
type Config struct {
	// Address is the server's, and From the one to dial from, if that matters.
	Address string
	From    netip.Addr
	// Timeout bounds each check.
	Timeout time.Duration
	// Connections is how many to hold at once.
	Connections int
	// Skip names checks to leave out.
	Skip []string
	// Begun and Ended hear of each check.
	Begun func(name string)
	Ended func(Result)
}

// Outcome is how a check went.
type Outcome string

// The outcomes.
const (
	Passed  Outcome = "passed"
	Failed  Outcome = "failed"
	Skipped Outcome = "skipped"
)

// Result is one check's.
type Result struct {
	Name    string        `json:"name"`
	Outcome Outcome       `json:"outcome"`
	Took    time.Duration `json:"took_ns"`
	// Detail says what was checked, why it failed, or why it was skipped.
	Detail string `json:"detail"`
}

// Report is a run's.
type Report struct {
	Address string `json:"address"`
	// Local and Peer are the two ends. They are missing if no connection was made.
	Local  *Peer    `json:"local,omitempty"`
	Peer   *Peer    `json:"peer,omitempty"`
	Checks []Result `json:"checks"`
}

// Passed reports whether no check failed.
func (r *Report) Passed() bool {
	return !slices.ContainsFunc(r.Checks, func(c Result) bool { return c.Outcome == Failed })
}

type check struct {
	name string
	// needs is what both ends must be able to do.
	needs verbs.Capabilities
	// run gets a connection of its own, so that one check's failure is not the next one's.
	run func(context.Context, *session) (detail string, err error)
}

const connectCheck = "connect"

var checks = []check{
	{connectCheck, 0, checkConnect},
	{"reject", 0, checkReject},
	{"messages", 0, checkMessages},
	{"bursts", 0, checkBursts},
	{"immediate", verbs.CapSendImmediate | verbs.CapWriteImmediate, checkImmediate},
	{"read", 0, checkRead},
	{"write", 0, checkWrite},
	{"atomics", verbs.CapAtomics, checkAtomics},
	{"datagrams", verbs.CapUD, checkDatagrams},
	{"multicast", verbs.CapUD | verbs.CapMulticast, checkMulticast},
	{"connections", 0, checkConnections},
	{"teardown", 0, checkTeardown},
}

// Optional returns the names of the checks that can be skipped: all but the first.
func Optional() (names []string) {
	for _, c := range checks[1:] {
		names = append(names, c.name)
	}
	return names
}

// client is one run.
type client struct {
	Config
	loop   *loop.Loop
	id     runID
	report Report
}

// Run makes every check against a server. The loop must not be inline.
func Run(ctx context.Context, l *loop.Loop, config Config) Report {
	cl := &client{Config: config, loop: l, report: Report{Address: config.Address}}
	for _, c := range checks {
		config.Begun(c.name)
		began := time.Now()
		outcome, detail := cl.attempt(ctx, c)
		result := Result{c.name, outcome, time.Since(began), detail}
		cl.report.Checks = append(cl.report.Checks, result)
		config.Ended(result)
	}
	return cl.report
}

func (cl *client) attempt(ctx context.Context, c check) (Outcome, string) {
	r := &cl.report
	switch {
	case slices.Contains(cl.Skip, c.name):
		return Skipped, "as asked"
	case ctx.Err() != nil:
		return Failed, "interrupted"
	case c.name == connectCheck:
	case r.Peer == nil:
		return Skipped, "there is no connection"
	case !r.Local.Capabilities.Has(c.needs):
		return Skipped, fmt.Sprintf("this end lacks %s", c.needs&^r.Local.Capabilities)
	case !r.Peer.Capabilities.Has(c.needs):
		return Skipped, fmt.Sprintf("the other end lacks %s", c.needs&^r.Peer.Capabilities)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, cl.Timeout, fmt.Errorf("not done after %v", cl.Timeout))
	defer cancel()
	detail, err := cl.onNewConnection(ctx, c)
	switch {
	case errors.Is(err, errLacking):
		return Skipped, err.Error()
	case err != nil:
		return Failed, err.Error()
	}
	return Passed, detail
}

// errLacking marks what turns out, only when it is tried, to be beyond a device.
var errLacking = errors.New("not supported")

func (cl *client) onNewConnection(ctx context.Context, c check) (string, error) {
	// With an id of its own, a check's tally leaves out what earlier ones left behind.
	_, _ = rand.Read(cl.id[:]) // It never fails.
	s, err := cl.dial(ctx)
	if err != nil {
		return "", err
	}
	defer s.abort()
	detail, err := c.run(ctx, s)
	if err == nil {
		return detail, s.close(ctx)
	}
	// A refused operation may come before the connection knows why it is ending.
	if errors.Is(err, net.ErrClosed) {
		if cause := s.ending(ctx); cause != nil {
			err = fmt.Errorf("%w: %w", err, cause)
		}
	}
	return detail, err
}
