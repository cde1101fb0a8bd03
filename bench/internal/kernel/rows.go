// Package kernel compares rdmaloop with C servers on the kernel's RDMA stack.
//
// An [Agent] on the server's host starts each server (servers.go), and the clients run in this
// process or under it (clients.go). This file lists the comparisons. csrc has the C programs.
package kernel

import (
	"context"
	"embed"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/internal/testenv/cbuild"
)

//go:embed csrc
var sources embed.FS

const (
	// serverCPU is the server's part of measure.CPU.
	serverCPU measure.Metric = "µs server CPU"

	// These are the sizes of messages.
	small = 64
	large = 64 << 10
)

// Build compiles the C echo server and client into dir, and returns the program's path.
func Build(ctx context.Context, dir string) (string, error) {
	return filepath.Join(dir, "echo"), cbuild.Compile(ctx, sources, dir,
		"-o", "echo", "csrc/echo.c", "csrc/server.c", "csrc/client.c", "-lrdmacm", "-libverbs")
}

// Options describes the hosts and the load.
type Options struct {
	// Host is the server's RDMA address, and Agent the TCP address of its [Agent].
	Host, Agent string
	// Echo is the program from [Build].
	Echo string
	// Accepts is how many connections the accept row makes.
	Accepts int
	Polling echo.Polling
}

// Rows lists the comparisons. Agent and Echo are read only when a turn runs, so they may be set
// later.
func (o *Options) Rows() []measure.Row {
	var (
		c      = server{Program: cEcho}
		inline = server{Program: rdmaloop, Mode: echo.Mode{Inline: true, Polling: o.Polling}}
		pool   = server{Program: rdmaloop, Mode: echo.Mode{Polling: o.Polling}}

		lone = load{size: small, conns: 1, inFlight: 1, Placement: child.Placement{Pinned: true}}
		busy = load{size: small, conns: 64, inFlight: 8}
		bulk = load{size: large, conns: 1, inFlight: 8}

		cLone = o.echoing("c-rtt", c, lone)
	)
	rows := []measure.Row{
		measure.LatencyRow("A raw server: a round trip, pinned", o.echoing("rtt-pool", pool, lone), cLone),
		measure.LatencyRow("A raw server: a round trip, `Inline`, pinned",
			o.echoing("rtt-inline", inline, lone), cLone),
		measure.RateRow("A raw server: echoes, 64 × 8",
			o.echoing("rate-pool", pool, busy), o.echoing("c-rate", c, busy)),
		measure.BandwidthRow("A raw server: echoes of 64 KiB, 1 × 8",
			o.echoing("bulk-pool", pool, bulk), o.echoing("c-bulk", c, bulk)),
		measure.RateRow(fmt.Sprintf("Accepting %d connections from `cmtime`", o.Accepts),
			o.accepting("accept", pool), o.accepting("cmtime", server{Program: cmtime})),
	}
	// The client is the same on both sides, so only the server's CPU time is shown.
	for _, row := range rows {
		row.Beside[slices.Index(row.Beside, measure.CPU)] = serverCPU
	}
	return rows
}

// Datagrams returns a side that is a pinned round trip between two C programs that poll their UD
// QPs without pause.
func (o *Options) Datagrams() *measure.Side {
	lone := load{size: small, conns: 1, inFlight: 1, Placement: child.Placement{Pinned: true, Spins: true}}
	return o.echoing("c-ud", server{Program: cDatagrams}, lone)
}
