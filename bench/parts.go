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

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/kernel"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/bench/internal/nulldev"
	"github.com/rdmaloop/rdmaloop/bench/internal/pair"
	"github.com/rdmaloop/rdmaloop/bench/internal/scale"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	agentPort = "7470"
	guestHost = "192.0.2.1"
)

// part is one table.
type part struct {
	name, title string
	rows        []measure.Row
	needsDevice bool
	// once is for counts that do not vary, and take long to get.
	once bool
	// prepare may be nil. What it starts ends with its context.
	prepare func(context.Context) error
}

func (s *settings) allParts() []part {
	null := nulldev.Options{Dir: filepath.Join(s.dir, "null"), ManyConns: s.many, Polling: s.polling}
	buildNull := func(ctx context.Context) error { return nulldev.Build(ctx, null.Dir) }
	inC := &kernel.Options{Host: cmp.Or(s.remote, s.host), Accepts: s.many / 10, Polling: s.polling}
	prepareC := func(ctx context.Context) error { return s.prepareKernel(ctx, inC) }
	soft := pair.Options{Provider: verbs.Soft, Host: "127.0.0.1", Polling: s.polling}
	device := pair.Options{Provider: verbs.RDMACore, Host: s.host, Polling: s.polling}
	return []part{
		{name: "a", title: "The null device: time for an echo", rows: null.Rows(), prepare: buildNull},
		{name: "b", title: "The kernel's stack: raw servers under one C client", rows: inC.Rows(), needsDevice: true, prepare: prepareC},
		{name: "c", title: "The embedded provider: small messages", rows: soft.MessageRows()},
		{name: "d", title: "The kernel's stack: small messages", rows: device.DeviceRows(inC.Datagrams()), needsDevice: true, prepare: prepareC},
		{name: "bulk", title: "The embedded provider: large transfers", rows: soft.LargeRows()},
		{name: "bulk-kernel", title: "The kernel's stack: large transfers", rows: device.LargeRows(), needsDevice: true},
		{name: "rpc", title: "The embedded provider: package rpc", rows: soft.CallRows()},
		{name: "rpc-kernel", title: "The kernel's stack: package rpc", rows: device.CallRows(), needsDevice: true},
		{name: "scale", title: "The kernel's stack: many connections", rows: scale.Rows(device.Provider, device.Host, s.many), needsDevice: true, once: true},
		{name: "scale-soft", title: "The embedded provider: many connections", rows: scale.Rows(soft.Provider, soft.Host, s.many), once: true},
	}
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
		if len(p.rows) > 0 {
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
		fmt.Fprintf(w, "%s  %-24s %s\n", p.name, row.Name, row.Case)
	}
}

func (s *settings) runPart(ctx context.Context, p part, stdout, stderr io.Writer) error {
	plan := s.Plan
	if p.once {
		plan.Turns = 1
	}
	// An emulated guest is not told of the time that it loses, so the run that booted it writes what surrounds the table.
	if !s.json && !child.InGuest() {
		before := measure.ReadMachine()
		fmt.Fprintf(stdout, "### %s\n\n", p.title)
		defer func() {
			fmt.Fprintf(stdout, "\nMedians of %d turns of %v, on %v polling. Steal time: %.1f %%.\n\n",
				plan.Turns, plan.Length, s.polling, measure.ReadMachine().StolenSince(before))
		}()
	}
	if p.needsDevice && s.host == "" && s.remote == "" {
		return s.runInGuest(ctx, p, stdout, stderr)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if p.prepare != nil {
		if err := p.prepare(ctx); err != nil {
			return err
		}
	}
	results, err := plan.Run(ctx, p.rows)
	if results == nil {
		return err
	}
	if s.json {
		return errors.Join(err, results.PrintJSON(stdout, p.name, p.rows))
	}
	results.PrintTable(stdout, p.rows)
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
	cmd := exec.CommandContext(ctx, s.guest, slices.Concat(
		[]string{"sh", "-c", `"$@" >"$GUEST_SHARE/table.md"`, "sh", self}, s.args,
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
