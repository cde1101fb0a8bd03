package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/kernel"
	"github.com/rdmaloop/rdmaloop/bench/internal/link"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/bench/internal/nulldev"
	"github.com/rdmaloop/rdmaloop/bench/internal/pair"
	"github.com/rdmaloop/rdmaloop/bench/internal/scale"
	"github.com/rdmaloop/rdmaloop/internal/testenv/imitation"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// part is one table.
type part struct {
	name, title string
	rows        []measure.Row
	// needsDevice is set for a part on the kernel's stack, and twoHosts if it can also use an agent
	// on another host.
	needsDevice, twoHosts bool
	// once limits a part to one turn. It is for counts that do not vary, and take long to get.
	once bool
	// prepare may be nil. What it starts ends with its context.
	prepare func(context.Context) error
}

func (s *settings) allParts() []part {
	null := nulldev.Options{Dir: filepath.Join(s.dir, "null"), ManyConns: s.many, Polling: s.polling}
	buildNull := func(ctx context.Context) error { return imitation.Null.Build(ctx, null.Dir) }
	againstC := &kernel.Options{Host: cmp.Or(s.remote, s.host), Accepts: s.many / 10, Polling: s.polling}
	prepareC := func(ctx context.Context) error { return s.prepareKernel(ctx, againstC) }
	shared := pair.Options{Provider: verbs.Soft, Host: "127.0.0.1", Polling: s.polling}
	shared.Carrier = verbs.CarrierSharedMemory
	tcp := shared
	tcp.Carrier = verbs.CarrierTCPOff
	links := tcp
	links.Host = link.ServerAddr
	links.Carrier = verbs.CarrierTCPRemote
	device := pair.Options{Provider: verbs.RDMACore, Host: s.host, Polling: s.polling}
	return []part{
		{name: "a", title: "The null device: time for an echo", rows: null.Rows(), prepare: buildNull},
		{
			name: "b", title: "The kernel's stack: raw servers under one C client",
			rows: againstC.Rows(), needsDevice: true, twoHosts: true, prepare: prepareC,
		},
		{name: "c", title: "Shared memory: small messages", rows: shared.MessageRows(s.many)},
		{
			name: "d", title: "The kernel's stack: small messages",
			rows: device.DeviceRows(againstC.Datagrams()), needsDevice: true, prepare: prepareC,
		},
		{name: "bulk", title: "Shared memory: large transfers", rows: shared.LargeRows()},
		{
			name: "bulk-kernel", title: "The kernel's stack: large transfers",
			rows: device.LargeRows(), needsDevice: true,
		},
		{name: "rpc", title: "Shared memory: package rpc", rows: shared.CallRows()},
		{
			name: "rpc-kernel", title: "The kernel's stack: package rpc",
			rows: device.DeviceCallRows(), needsDevice: true,
		},
		{name: "ucx", title: "Shared memory: against UCX's", rows: shared.SpinningRows()},
		{name: "tcp", title: "The embedded provider over TCP", rows: tcp.TCPRows()},
		{name: "links", title: "The embedded provider over emulated links", rows: links.LinkRows()},
		{
			name: "scale", title: "The kernel's stack: many connections",
			rows: scale.Rows(device.Provider, device.Host, s.many), needsDevice: true, once: true,
		},
		{
			name: "scale-soft", title: "The embedded provider: many connections",
			rows: scale.Rows(shared.Provider, shared.Host, s.many), once: true,
		},
	}
}

// chosenParts returns the parts that -parts names, with only the rows that -rows matches.
func (s *settings) chosenParts() ([]part, error) {
	all := s.allParts()
	isUnwanted := func(row measure.Row) bool { return !s.rows.MatchString(row.Name) }
	var chosen []part
	for _, name := range s.parts {
		index := slices.IndexFunc(all, func(p part) bool { return p.name == name })
		if index < 0 {
			return nil, fmt.Errorf("there is no part %q; -h lists them", name)
		}
		p := all[index]
		if s.remote != "" && p.needsDevice && !p.twoHosts {
			return nil, fmt.Errorf("part %s runs on one host; use -host instead of -server", name)
		}
		p.rows = slices.DeleteFunc(slices.Clone(p.rows), isUnwanted)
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
	// An emulated guest cannot see its steal time, so the process that booted it writes the title
	// and the footer.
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
