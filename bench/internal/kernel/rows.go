// Package kernel compares rdmaloop with C servers on the kernel's RDMA stack.
// An agent on the server's host starts each server; the clients run here.
package kernel

import (
	"context"
	"embed"
	"fmt"
	"path/filepath"

	"github.com/rdmaloop/rdmaloop/bench/internal/cbuild"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

//go:embed csrc
var sources embed.FS

const (
	roundTrips    measure.Metric = "round trips/s"
	roundTripTail measure.Metric = "µs p99"
	messageRate   measure.Metric = "msg/s"
	byteRate      measure.Metric = "MB/s"
	acceptRate    measure.Metric = "conns/s"
	serverCPU     measure.Metric = "% CPU"

	small, large = 64, 64 << 10
	loadedConns  = 64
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
	// InFlight is per connection under load. ManyConns is for accepting and idling.
	InFlight, ManyConns int
	Polling             echo.Polling
}

// Rows lists the comparisons. The turns read o, so it may be completed afterwards.
func (o *Options) Rows() []measure.Row {
	var (
		c      = server{Program: cEcho}
		inline = server{Program: rdmaloop, Mode: echo.Mode{Inline: true, Polling: o.Polling}}
		pool   = server{Program: rdmaloop, Mode: echo.Mode{Polling: o.Polling}}
		retain = server{Program: rdmaloop, Mode: inline.Mode, ZeroCopy: true}
		none   measure.Target
		rows   []measure.Row
	)
	add := func(name, what string, metric measure.Metric, ours, baseline *measure.Side, target measure.Target) {
		rows = append(rows, measure.Row{
			Name: name, Measure: what, Metric: metric, Beside: []measure.Metric{roundTripTail, serverCPU},
			Ours: ours, Baselines: []*measure.Side{baseline}, HigherIsBetter: true, Target: target,
		})
	}

	lone := load{size: small, conns: 1, inFlight: 1}
	ours, theirs := o.echoing("rtt-inline", inline, lone), o.echoing("c-rtt", c, lone)
	add("rtt-inline", "One 64-byte message in flight, inline", roundTrips, ours, theirs, measure.AtLeast(0.9))
	add("rtt-pool", "The same, pool", roundTrips, o.echoing("rtt-pool", pool, lone), theirs, measure.AtLeast(0.7))
	add("rtt-perftest", "Inline, beside perftest", roundTrips, ours, o.perftest(sendLatency, small), none)

	busy := load{size: small, conns: loadedConns, inFlight: o.InFlight}
	ours, theirs = o.echoing("rate-inline", inline, busy), o.echoing("c-rate", c, busy)
	add("rate-inline", fmt.Sprintf("%d connections × %d, inline", loadedConns, o.InFlight), messageRate, ours, theirs, measure.AtLeast(1))
	add("rate-pool", "The same, pool", messageRate, o.echoing("rate-pool", pool, busy), theirs, measure.AtLeast(1))
	add("rate-perftest", "Inline, beside perftest's one-way rate", messageRate, ours, o.perftest(sendBandwidth, small), none)

	bulk := load{size: large, conns: 1, inFlight: o.InFlight}
	ours, theirs = o.echoing("bulk-inline", inline, bulk), o.echoing("c-bulk", c, bulk)
	add("bulk-inline", fmt.Sprintf("64 KiB messages, %d in flight, inline", o.InFlight), byteRate, ours, theirs, measure.AtLeast(0.95))
	add("bulk-pool", "The same, pool", byteRate, o.echoing("bulk-pool", pool, bulk), theirs, measure.AtLeast(0.95))
	add("bulk-retain", "The same, inline, without the copy", byteRate, o.echoing("bulk-retain", retain, bulk), theirs, measure.AtLeast(0.95))
	add("bulk-perftest", "Inline, beside perftest's one-way rate", byteRate, ours, o.perftest(sendBandwidth, large), none)

	add("accept", fmt.Sprintf("Accepting %d connections from cmtime", o.ManyConns), acceptRate,
		o.accepting("accept-pool", pool), o.accepting("cmtime", server{Program: cmtime}), measure.AtLeast(0.9))
	return rows
}
