package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/selftest"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const selftestHelp = `Usage: rdmaloop selftest [OPTIONS]              on each active port of this host
       rdmaloop selftest --listen [ADDRESS]     or between two hosts: at one end
       rdmaloop selftest [OPTIONS] HOST[:PORT]  and at the other

Checks every kind of operation, and compares every byte. The checks are connect,
reject, messages, bursts, immediate, read, write, atomics, datagrams, multicast,
connections and teardown. What a device lacks is skipped. The port is ` + defaultPort + `
unless given.

  --listen          serve until interrupted, on every device or at ADDRESS
  --from ADDRESS    use only the port that has this IP address
  --connections N   how many to hold at once (200)
  --skip A,B        leave out these checks
  --timeout D       how long one check may take (20s)
  --json            print one JSON report, fit for a bug report

Exit status:
  0  no check failed
  1  one did, or none could run
  2  the command line is wrong
  3  none failed, but there is no RDMA device: the embedded provider was checked
`

// The verdicts of selftest, beside embeddedOnly.
const (
	passed verdict = "passed"
	failed verdict = "failed"
)

// selftestReport is the output of "selftest --json".
type selftestReport struct {
	Verdict verdict `json:"verdict"`
	// Error is a failure that belongs to no check.
	Error   string            `json:"error,omitempty"`
	Runs    []selftest.Report `json:"runs"`
	Version string            `json:"version"`
	Go      string            `json:"go"`
	Kernel  string            `json:"kernel"`
	Doctor  *doctorReport     `json:"doctor,omitempty"`
}

type selftestOptions struct {
	selftest.Config
	listen, json bool
}

func parseSelftest(args []string) (o selftestOptions, err error) {
	flags := flag.NewFlagSet("selftest", flag.ContinueOnError)
	flags.BoolVar(&o.listen, "listen", false, "")
	flags.BoolVar(&o.json, "json", false, "")
	flags.TextVar(&o.From, "from", netip.Addr{}, "")
	flags.IntVar(&o.Connections, "connections", 200, "")
	flags.DurationVar(&o.Timeout, "timeout", 20*time.Second, "")
	flags.Func("skip", "", func(names string) error {
		for name := range strings.SplitSeq(names, ",") {
			if o.Skip = append(o.Skip, name); !slices.Contains(selftest.Optional(), name) {
				return fmt.Errorf("the checks that can be skipped are %s", strings.Join(selftest.Optional(), ", "))
			}
		}
		return nil
	})
	operands, err := parse(flags, args)
	switch {
	case err != nil:
	case o.listen && flags.NFlag() > 1:
		err = errors.New("the other options are for the end that dials, not for --listen")
	case len(operands) > 1:
		err = fmt.Errorf("give one address, not %q", operands)
	case o.Connections < 1 || o.Connections > selftest.MostConnections:
		err = fmt.Errorf("--connections must be from 1 to %d", selftest.MostConnections)
	case o.Timeout < time.Second:
		err = errors.New("--timeout must be at least 1s")
	case o.listen || len(operands) == 1:
		o.Address = withPort(strings.Join(operands, ""))
	}
	return o, err
}

func selftestCommand(ctx context.Context, args []string, con console) (status int) {
	o, err := parseSelftest(args)
	if err != nil {
		return con.refuse("selftest", selftestHelp, err)
	}
	if o.listen {
		if err := serveSelftests(ctx, o.Address, con); err != nil {
			fmt.Fprintln(con.err, "rdmaloop selftest:", err)
			return exitFailed
		}
		return exitOK
	}
	t := selftester{selftestOptions: o, con: con, report: selftestReport{Verdict: passed, Runs: []selftest.Report{}}}
	r := &t.report
	if err := t.run(ctx); err != nil {
		r.Verdict, r.Error = failed, err.Error()
	}
	status = map[verdict]int{passed: exitOK, failed: exitFailed, embeddedOnly: exitEmbeddedOnly}[r.Verdict]
	if o.json {
		r.describeMachine(ctx, o.Timeout, con)
		return finishJSON(con, r, status)
	}
	t.conclude()
	return status
}

func serveSelftests(ctx context.Context, address string, con console) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()
	ln, err := selftest.Listen(l, address)
	if err != nil {
		return err
	}
	fmt.Fprintf(con.out, "listening on %s\nprovider %s, because %s\nat the other end, run: rdmaloop selftest %s\n",
		ln.Addr(), l.Provider().Name(), l.Provider().Reason(), addressToDial(l.Provider(), ln.Addr()))
	select {
	case <-ctx.Done():
		return nil
	case <-ln.Done():
		return ln.Err()
	}
}

// selftester is one use of the command.
type selftester struct {
	selftestOptions
	con    console
	report selftestReport
}

func (t *selftester) printf(format string, args ...any) {
	t.con.endProgress()
	if !t.json {
		fmt.Fprintf(t.con.out, format, args...)
	}
}

func (t *selftester) run(ctx context.Context) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	t.printf("provider %s, because %s\n", l.Provider().Name(), l.Provider().Reason())
	if l.Provider().Fallback() {
		t.report.Verdict = embeddedOnly
	}
	if t.Address != "" {
		t.check(ctx, l, t.Config)
	} else {
		err = t.checkPorts(ctx, l)
	}
	if err != nil || t.report.Verdict == failed {
		// Say so now: kernel iWARP takes minutes to give up a dial.
		l.BeginShutdown(context.Background())
		return err
	}
	ctx, cancel := withTimeout(ctx, t.Timeout)
	defer cancel()
	if err := l.Shutdown(ctx); err != nil {
		return err
	}
	if left := l.Stats().BuffersInUse; left > 0 {
		return fmt.Errorf("%d buffers had not come back when the loop ended", left)
	}
	return nil
}

func (t *selftester) checkPorts(ctx context.Context, l *loop.Loop) error {
	addrs := []netip.Addr{t.From}
	if !t.From.IsValid() {
		var err error
		if addrs, err = portAddresses(l.Provider()); err != nil {
			return err
		}
	}
	for _, addr := range addrs {
		ln, err := selftest.Listen(l, netip.AddrPortFrom(addr, 0).String())
		if err != nil {
			return err
		}
		config := t.Config
		config.Address, config.From = ln.Addr().String(), addr
		t.check(ctx, l, config)
	}
	return nil
}

// portAddresses returns the first address of each active port.
func portAddresses(p *verbs.Provider) (addrs []netip.Addr, err error) {
	devices, err := p.Devices()
	for _, device := range devices {
		for _, port := range describeDevice(device).Ports {
			if port.state == verbs.PortActive && len(port.Addresses) > 0 && !slices.Contains(addrs, port.Addresses[0]) {
				addrs = append(addrs, port.Addresses[0])
			}
		}
	}
	if err == nil && len(addrs) == 0 {
		err = errors.New("no RDMA port is up and has an IP address")
	}
	return addrs, err
}

func (t *selftester) check(ctx context.Context, l *loop.Loop, config selftest.Config) {
	t.printf("\nagainst %s\n", config.Address)
	config.Begun = func(name string) { t.con.progress(name, -1, "checking") }
	config.Ended = func(r selftest.Result) {
		const indent = 35
		outcome, took := string(r.Outcome), short(r.Took)
		switch r.Outcome {
		case selftest.Failed:
			outcome = strings.ToUpper(outcome)
		case selftest.Skipped:
			took = ""
		default:
		}
		t.printf("  %-12s %-7s %9s   %s\n", r.Name, outcome, took, wrap(r.Detail, indent))
	}
	run := selftest.Run(ctx, l, config)
	if t.report.Runs = append(t.report.Runs, run); !run.Passed() {
		t.report.Verdict = failed
	}
}

func (t *selftester) conclude() {
	count := map[selftest.Outcome]int{}
	for _, run := range t.report.Runs {
		for _, c := range run.Checks {
			count[c.Outcome]++
		}
	}
	t.printf("\n%d passed, %d skipped, %d failed\n", count[selftest.Passed], count[selftest.Skipped], count[selftest.Failed])
	if t.report.Error != "" {
		fmt.Fprintln(t.con.err, "rdmaloop selftest:", t.report.Error)
	}
	switch t.report.Verdict {
	case failed:
		t.printf("Run \"rdmaloop doctor\" on each host. For a bug report, repeat this with --json.\n")
	case embeddedOnly:
		t.printf("This machine has no RDMA device, so only the embedded provider was checked.\n")
	default:
	}
}

func (r *selftestReport) describeMachine(ctx context.Context, timeout time.Duration, con console) {
	if build, ok := debug.ReadBuildInfo(); ok {
		r.Version = build.Main.Version
	}
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease") // Only Linux has it.
	r.Go, r.Kernel = runtime.Version()+" "+runtime.GOOS+"/"+runtime.GOARCH, strings.TrimSpace(string(kernel))
	r.Doctor = examine(ctx, timeout, con)
	con.endProgress()
}
