package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/selftest"
	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/session"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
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

// runSelftests runs the checks against the server at config.Address. If there is no address, it
// runs them on each port of this host, against a server of its own.
func runSelftests(ctx context.Context, config selftest.Config, con console.Console) *selftestReport {
	r := &selftestReport{Verdict: passed, Runs: []selftest.Report{}}
	if err := r.run(ctx, config, con); err != nil {
		r.Verdict = failed
		r.Error = err.Error()
	}
	return r
}

func (r *selftestReport) run(ctx context.Context, config selftest.Config, con console.Console) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	con.Printf("provider %s\n", console.Provider(l.Provider()))
	if l.Provider().Fallback() {
		r.Verdict = embeddedOnly
	}
	if config.Address != "" {
		r.add(selftest.Run(ctx, l, config, con))
	} else {
		err = r.runOnOwnPorts(ctx, l, config, con)
	}
	if err != nil || r.Verdict == failed {
		// Report the failure without waiting for the loop to end, because kernel iWARP takes
		// minutes to give up a dial.
		l.BeginShutdown(context.Background())
		return err
	}

	ctx, cancel := session.WithTimeout(ctx, config.Timeout)
	defer cancel()
	if err := l.Shutdown(ctx); err != nil {
		return err
	}
	if left := l.Stats().BuffersInUse; left > 0 {
		return fmt.Errorf("%d buffers had not come back when the loop ended", left)
	}
	return nil
}

func (r *selftestReport) runOnOwnPorts(
	ctx context.Context, l *loop.Loop, config selftest.Config, con console.Console,
) error {
	addrs, err := addressesToCheck(l.Provider(), config.From)
	if err != nil {
		return err
	}
	for _, addr := range addrs {
		ln, err := selftest.Listen(l, netip.AddrPortFrom(addr, 0).String())
		if err != nil {
			return err
		}
		config.Address = ln.Addr().String()
		config.From = addr
		r.add(selftest.Run(ctx, l, config, con))
	}
	return nil
}

// addressesToCheck returns the address that --from gave, or else the first one of each active port.
func addressesToCheck(provider *verbs.Provider, from netip.Addr) ([]netip.Addr, error) {
	if from.IsValid() {
		return []netip.Addr{from}, nil
	}
	ports, err := activePorts(provider)
	if err != nil {
		return nil, err
	}
	var addrs []netip.Addr
	for _, port := range ports {
		if len(port.Addrs) > 0 && !slices.Contains(addrs, port.Addrs[0]) {
			addrs = append(addrs, port.Addrs[0])
		}
	}
	if len(addrs) == 0 {
		return nil, errors.New("no RDMA port is up and has an IP address")
	}
	return addrs, nil
}

func (r *selftestReport) add(run selftest.Report) {
	r.Runs = append(r.Runs, run)
	if !run.Passed() {
		r.Verdict = failed
	}
}

func (r *selftestReport) printSummary(con console.Console) {
	count := map[selftest.Outcome]int{}
	for _, run := range r.Runs {
		for _, check := range run.Checks {
			count[check.Outcome]++
		}
	}
	con.Printf("\n%d passed, %d skipped, %d failed\n",
		count[selftest.Passed], count[selftest.Skipped], count[selftest.Failed])
	if r.Error != "" {
		fmt.Fprintln(con.Err, "rdmaloop selftest:", r.Error)
	}
	switch r.Verdict {
	case failed:
		con.Printf("Run \"rdmaloop doctor\" on each host. For a bug report, repeat this with --json.\n")
	case embeddedOnly:
		con.Printf("This machine has no RDMA device, so only the embedded provider was checked.\n")
	default:
	}
}

// describeMachine adds what a bug report needs: the versions, and all that the doctor finds.
func (r *selftestReport) describeMachine(ctx context.Context, timeout time.Duration, con console.Console) {
	if build, ok := debug.ReadBuildInfo(); ok {
		r.Version = build.Main.Version
	}
	r.Go = runtime.Version() + " " + runtime.GOOS + "/" + runtime.GOARCH
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease") // Only Linux has this file.
	r.Kernel = strings.TrimSpace(string(kernel))
	r.Doctor = examine(ctx, timeout, con)
}
