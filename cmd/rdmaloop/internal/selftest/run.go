package selftest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Config describes a run.
type Config struct {
	// Address is the server's host and port.
	Address string
	// From is the local address to dial from. The zero value leaves the choice to the library.
	From netip.Addr
	// Timeout is how long one check may take.
	Timeout time.Duration
	// Connections is how many connections to hold at once.
	Connections int
	// Skip names the checks to leave out.
	Skip []string
}

// Outcome says how a check went.
type Outcome string

// The outcomes of a check.
const (
	Passed  Outcome = "passed"
	Failed  Outcome = "failed"
	Skipped Outcome = "skipped"
)

// Result is what one check found.
type Result struct {
	Name    string        `json:"name"`
	Outcome Outcome       `json:"outcome"`
	Took    time.Duration `json:"took_ns"`
	// Detail says what was checked, why the check failed, or why it was skipped.
	Detail string `json:"detail"`
}

// Report is what a whole run found.
type Report struct {
	Address string `json:"address"`
	// Local and Peer are the two ends. They are nil if no connection was made.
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
	// run is given a new connection, so that one check's failure does not spoil the next check.
	run func(context.Context, *client) (detail string, err error)
}

// connectCheck names the check that comes first. The others depend on what it learns.
const connectCheck = "connect"

var checks = []check{
	{name: connectCheck, run: checkConnect},
	{name: "reject", run: checkReject},
	{name: "messages", run: checkMessages},
	{name: "bursts", run: checkBursts},
	{name: "immediate", run: checkImmediate, needs: verbs.CapSendImmediate | verbs.CapWriteImmediate},
	{name: "read", run: checkRead},
	{name: "write", run: checkWrite},
	{name: "atomics", run: checkAtomics, needs: verbs.CapAtomics},
	{name: "datagrams", run: checkDatagrams, needs: verbs.CapUD},
	{name: "multicast", run: checkMulticast, needs: verbs.CapUD | verbs.CapMulticast},
	{name: "connections", run: checkConnections},
	{name: "teardown", run: checkTeardown},
}

// Optional returns the names of the checks that can be skipped, which is every check but
// connectCheck.
func Optional() []string {
	var names []string
	for _, c := range checks[1:] {
		names = append(names, c.name)
	}
	return names
}

// errUnsupported marks an operation that a device turns out to lack only when it is tried. A check
// that fails with it counts as skipped.
var errUnsupported = errors.New("not supported")

// runner is the state of one run.
type runner struct {
	Config
	loop *loop.Loop
	// checkID belongs to the check under way.
	checkID checkID
	report  Report
}

// Run runs every check against a server, and prints each result to con. It blocks, so a callback
// must not call it. The loop must not be inline.
func Run(ctx context.Context, l *loop.Loop, config Config, con console.Console) Report {
	r := &runner{Config: config, loop: l, report: Report{Address: config.Address}}
	con.Printf("\nagainst %s\n", config.Address)
	for _, c := range checks {
		con.Progress(c.name, "checking")
		began := time.Now()
		outcome, detail := r.attempt(ctx, c)
		result := Result{Name: c.name, Outcome: outcome, Took: time.Since(began), Detail: detail}
		r.report.Checks = append(r.report.Checks, result)
		result.print(con)
	}
	return r.report
}

func (r Result) print(con console.Console) {
	const detailColumn = 35
	outcome := string(r.Outcome)
	if r.Outcome == Failed {
		outcome = strings.ToUpper(outcome)
	}
	took := ""
	if r.Outcome != Skipped {
		took = console.Duration(r.Took)
	}
	con.Printf("  %-12s %-7s %9s   %s\n", r.Name, outcome, took, console.Wrap(r.Detail, detailColumn))
}

// attempt runs a check, unless there is a reason to skip it.
func (r *runner) attempt(ctx context.Context, c check) (_ Outcome, detail string) {
	if slices.Contains(r.Skip, c.name) {
		return Skipped, "as asked"
	}
	if ctx.Err() != nil {
		return Failed, "interrupted"
	}
	if reason := r.whyImpossible(c); reason != "" {
		return Skipped, reason
	}
	ctx, cancel := context.WithTimeoutCause(ctx, r.Timeout, fmt.Errorf("not done after %v", r.Timeout))
	defer cancel()
	detail, err := r.runOnNewConnection(ctx, c)
	switch {
	case errors.Is(err, errUnsupported):
		return Skipped, err.Error()
	case err != nil:
		return Failed, err.Error()
	default:
		return Passed, detail
	}
}

// whyImpossible says why the two ends cannot run a check. It returns "" if they can.
func (r *runner) whyImpossible(c check) string {
	local, peer := r.report.Local, r.report.Peer
	switch {
	case c.name == connectCheck:
		return ""
	case peer == nil:
		return "there is no connection"
	case !local.Capabilities.Has(c.needs):
		return fmt.Sprintf("this end lacks %s", c.needs&^local.Capabilities)
	case !peer.Capabilities.Has(c.needs):
		return fmt.Sprintf("the other end lacks %s", c.needs&^peer.Capabilities)
	default:
		return ""
	}
}

func (r *runner) runOnNewConnection(ctx context.Context, c check) (detail string, err error) {
	_, _ = rand.Read(r.checkID[:]) // Read never fails.
	cl, err := r.dial(ctx)
	if err != nil {
		return "", err
	}
	defer cl.abort()
	detail, err = c.run(ctx, cl)
	if err == nil {
		return detail, cl.close(ctx)
	}
	// A connection that is ending may refuse an operation before it knows the cause of its end.
	if errors.Is(err, net.ErrClosed) {
		if cause := cl.conn.Wait(ctx); cause != nil {
			err = fmt.Errorf("%w: %w", err, cause)
		}
	}
	return detail, err
}
