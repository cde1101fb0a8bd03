package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/rdmaloop/rdmaloop/bench/internal/bulk"
	"github.com/rdmaloop/rdmaloop/bench/internal/calls"
	"github.com/rdmaloop/rdmaloop/bench/internal/kernel"
	"github.com/rdmaloop/rdmaloop/bench/internal/loopback"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/bench/internal/nulldev"
	"github.com/rdmaloop/rdmaloop/bench/internal/scale"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	agentPort = "7470"
	guestHost = "192.0.2.1"
)

// part is either rows to compare, or a run that prints a table of its own.
type part struct {
	name, title string
	needsDevice bool
	rows        []measure.Row
	// prepare may be nil. What it starts ends with its context.
	prepare func(context.Context) error
	run     func(context.Context, io.Writer) error
}

func (s *settings) allParts() []part {
	null := nulldev.Options{Dir: filepath.Join(s.dir, "null"), ManyConns: s.many, Polling: s.polling}
	onKernel := &kernel.Options{Host: cmp.Or(s.remote, s.host), InFlight: s.inFlight, ManyConns: s.many / 10, Polling: s.polling}
	onOneHost := loopback.Options{InFlight: s.inFlight, Polling: s.polling}
	scaleOn := func(provider verbs.ProviderName, host string) func(context.Context, io.Writer) error {
		return scale.Options{Provider: provider, Host: host, Conns: s.many, Idle: 5 * s.Length, Progress: s.Progress}.Run
	}
	return []part{{
		name: "a", rows: null.Rows(),
		title:   "Null device, time for a 64-byte echo",
		prepare: func(ctx context.Context) error { return nulldev.Build(ctx, null.Dir) },
	}, {
		name: "b", rows: onKernel.Rows(), needsDevice: true,
		title:   "Raw echo servers on the kernel's stack, driven by the same C client",
		prepare: func(ctx context.Context) error { return s.prepareKernel(ctx, onKernel) },
	}, {
		name: "c", rows: onOneHost.Rows(),
		title: "The soft provider against TCP on loopback, 64-byte messages",
	}, {
		name: "d", rows: onOneHost.KernelRows(cmp.Or(s.host, guestHost)), needsDevice: true,
		title: "rdmaloop at both ends on the kernel's stack, one 64-byte message in flight",
	}, {
		name: "rpc", rows: calls.Options{Provider: verbs.Soft, Host: "127.0.0.1", Polling: s.polling}.Rows(),
		title: "Package rpc on the soft provider",
	}, {
		name: "rpc-kernel", rows: calls.Options{Provider: verbs.RDMACore, Host: s.host, Polling: s.polling}.Rows(), needsDevice: true,
		title: "Package rpc on the kernel's stack",
	}, {
		name: "scale", run: scaleOn(verbs.RDMACore, s.host), needsDevice: true,
	}, {
		name: "scale-soft", run: scaleOn(verbs.Soft, "127.0.0.1"),
	}, {
		name: "bulk", rows: bulk.SoftRows(),
		title: "Large transfers on default settings, two in flight: the soft provider against TCP",
	}, {
		name: "bulk-kernel", rows: bulk.KernelRows(cmp.Or(s.host, guestHost)), needsDevice: true,
		title: "Large transfers on default settings, two in flight, on the kernel's stack against UCX",
	}}
}

func (s *settings) chosenParts() (chosen []part, err error) {
	all := s.allParts()
	for _, name := range s.parts {
		index := slices.IndexFunc(all, func(p part) bool { return p.name == name })
		if index < 0 {
			return nil, fmt.Errorf("there is no part %q; -h lists them", name)
		}
		if p := all[index]; p.needsDevice && p.name != "b" && s.remote != "" {
			return nil, fmt.Errorf("part %s runs on one host; use -host instead of -server", name)
		}
		p := all[index]
		p.rows = slices.DeleteFunc(slices.Clone(p.rows), func(row measure.Row) bool { return !s.rows.MatchString(row.Name) })
		if len(p.rows) > 0 || p.run != nil {
			chosen = append(chosen, p)
		}
	}
	if len(chosen) == 0 {
		return nil, errors.New("-rows matches no row of these parts; -list names them")
	}
	return chosen, nil
}

func (p part) list(w io.Writer) {
	for _, row := range p.rows {
		fmt.Fprintf(w, "%s  %-24s %s\n", p.name, row.Name, row.Measure)
	}
}

func (s *settings) runPart(ctx context.Context, p part, stdout, stderr io.Writer) error {
	if p.needsDevice && s.host == "" && s.remote == "" {
		return s.runInGuest(ctx, p, stdout, stderr)
	}
	if p.run != nil {
		return p.run(ctx, stdout)
	}
	if err := s.HoldCounters(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if p.prepare != nil {
		if err := p.prepare(ctx); err != nil {
			return err
		}
	}
	results, err := s.Run(ctx, p.rows)
	if results == nil {
		return err
	}
	if s.json {
		return errors.Join(err, results.PrintJSON(stdout, p.rows))
	}
	fmt.Fprintf(stdout, "%s. Medians of %d turns of %v, %s polling.\n\n", p.title, s.Turns, s.Length, s.polling)
	results.Print(stdout, p.rows)
	fmt.Fprintln(stdout)
	return err
}

func (s *settings) buildEcho(ctx context.Context) (err error) {
	if s.cEcho == "" {
		s.cEcho, err = kernel.Build(ctx, filepath.Join(s.dir, "kernel"))
	}
	return err
}

// prepareKernel finds the agent on another host, or starts one on loopback.
func (s *settings) prepareKernel(ctx context.Context, o *kernel.Options) error {
	if err := s.buildEcho(ctx); err != nil {
		return err
	}
	o.Echo, o.Agent = s.cEcho, net.JoinHostPort(s.remote, agentPort)
	if s.remote != "" {
		return nil
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	o.Agent = listener.Addr().String()
	go func() { _ = s.newAgent().Serve(ctx, listener) }() // if it fails, so does the next turn
	return nil
}

func (s *settings) newAgent() kernel.Agent {
	return kernel.Agent{Host: s.host, Echo: s.cEcho, ProfileDir: s.ProfileDir}
}

func (s *settings) runAgent(ctx context.Context, stderr io.Writer) error {
	if err := s.buildEcho(ctx); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(s.host, agentPort))
	if err != nil {
		return err
	}
	fmt.Fprintf(stderr, "serving until interrupted; on the other host run bench -parts b -server %s\n", s.host)
	if err := s.newAgent().Serve(ctx, listener); ctx.Err() == nil {
		return err
	}
	return nil
}

// runInGuest runs this program again, in one boot. Of two settings of a flag the later counts.
func (s *settings) runInGuest(ctx context.Context, p part, stdout, stderr io.Writer) error {
	// The guest sees a program's folder read-only, so that must not be one like /tmp.
	self := filepath.Join(s.dir, "bench")
	if err := errors.Join(copySelf(self), s.buildEcho(ctx)); err != nil {
		return err
	}
	// The guest has one stream for both outputs, and the table must stay apart from the progress.
	share := cmp.Or(s.ProfileDir, filepath.Join(s.dir, "share-"+p.name))
	table := filepath.Join(share, "table.md")
	if err := os.MkdirAll(share, 0o755); err != nil {
		return err
	}
	defer func() { _ = os.Remove(table) }()
	script := `"$@" >"$GUEST_SHARE/table.md"`
	if s.Count {
		script = "mount -t tracefs tracefs /sys/kernel/tracing && " + script
	}
	cmd := exec.CommandContext(ctx, s.guest, slices.Concat(
		[]string{"sh", "-c", script, "sh", self}, s.args,
		[]string{"-parts", p.name, "-host", guestHost, "-cecho", s.cEcho, "-cpuprofile", s.ProfileDir})...)
	cmd.Env = append(os.Environ(), "GUEST_SHARE="+share, "GUEST_TIMEOUT="+cmp.Or(os.Getenv("GUEST_TIMEOUT"), "1800"))
	cmd.Stdout, cmd.Stderr = stderr, stderr
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) }
	runErr := cmd.Run()
	text, err := os.ReadFile(table)
	if err == nil {
		_, err = stdout.Write(text)
	}
	if runErr != nil {
		return fmt.Errorf("in the guest (with an RDMA device, use -host instead): %w", runErr)
	}
	return err
}

func copySelf(to string) error {
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return err
	}
	return os.WriteFile(to, program, 0o700)
}
