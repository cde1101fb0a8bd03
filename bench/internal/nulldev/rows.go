// Package nulldev measures the framework's own cost, over a device that completes work at once.
package nulldev

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/rdmaloop/rdmaloop/bench/internal/cbuild"
	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

//go:embed fixture
var sources embed.FS

const (
	timePerMessage measure.Metric = "ns"
	cpuPerMessage  measure.Metric = "CPU ns"
	rate           measure.Metric = "msg/s"
	allocations    measure.Metric = "allocs"

	fewConns = 64
	// Timers and the runtime allocate a little that no message causes.
	noAllocations = 0.001
)

type server string

const (
	cLoop     server = "c-loop"
	goLoop    server = "go-loop"
	raw       server = "raw"
	managed   server = "managed"
	twoLoops  server = "group"
	unicast   server = "ud"
	multicast server = "multicast"
)

type job struct {
	measure.Window
	echo.Mode
	Server          server
	Conns, InFlight int
}

// Role is the child in which a turn runs.
var Role = child.Role[job]{Name: "null device", Play: play}

// Options describes the load.
type Options struct {
	// Dir is where Build has put the null device.
	Dir string
	// InFlight is the messages that each peer keeps in flight.
	InFlight, ManyConns int
	Polling             echo.Polling
}

// Build compiles the null device into dir, under the names of both libraries.
func Build(ctx context.Context, dir string) error {
	const library = "libnulldev.so"
	if _, err := os.Stat(filepath.Join(dir, library)); err == nil {
		return nil // Another part has built it.
	}
	return errors.Join(
		cbuild.Compile(ctx, sources, dir, "-shared", "-fPIC", "-Wl,-Bsymbolic,-z,defs", "-o", library,
			"fixture/baseline.c", "fixture/cm.c", "fixture/datapath.c", "fixture/mirror.c", "fixture/verbs.c"),
		os.Symlink(library, filepath.Join(dir, "libibverbs.so.1")),
		os.Symlink(library, filepath.Join(dir, "librdmacm.so.1")),
	)
}

func (o Options) side(s server, inline bool, conns int) *measure.Side {
	mode := echo.Mode{Inline: inline, Polling: o.Polling}
	name := fmt.Sprintf("%s-%s-%d", s, mode.Dispatch(), conns)
	if s == cLoop || s == goLoop {
		name = fmt.Sprintf("%s-%d", s, conns)
	}
	if o.InFlight == 1 {
		name += "x1"
	}
	return &measure.Side{Name: name, Turn: func(ctx context.Context, w measure.Window) (sample measure.Sample, err error) {
		err = Role.Run(ctx, job{w, mode, s, conns, o.InFlight}, &sample, "LD_LIBRARY_PATH="+o.Dir)
		return sample, err
	}}
}

// Rows lists the comparisons.
func (o Options) Rows() []measure.Row {
	const inline, pool = true, false
	var (
		c, thin                    = o.side(cLoop, inline, fewConns), o.side(goLoop, inline, fewConns)
		rawInline, rawPool         = o.side(raw, inline, fewConns), o.side(raw, pool, fewConns)
		managedInline, managedPool = o.side(managed, inline, fewConns), o.side(managed, pool, fewConns)
		none                       measure.Target
	)
	lone := o
	lone.InFlight = 1
	loneThin := lone.side(goLoop, inline, fewConns)
	timed := func(name, what string, ours, baseline *measure.Side, target measure.Target) measure.Row {
		return measure.Row{Name: name, Measure: what, Metric: timePerMessage, Ours: ours, Baselines: []*measure.Side{baseline}, Target: target}
	}
	crowded := func(name, what string, s server, inline bool, baseline *measure.Side, target measure.Target) measure.Row {
		what = fmt.Sprintf("%s, %d connections, %d in flight", what, o.ManyConns, o.ManyConns*o.InFlight)
		return timed(name, what, o.side(s, inline, o.ManyConns), baseline, target)
	}
	allocating := func(name, what string, ours *measure.Side) measure.Row {
		return measure.Row{Name: name, Measure: "Allocations, " + what, Metric: allocations, Ours: ours, Target: measure.Under(noAllocations)}
	}
	return []measure.Row{
		timed("inline", "Raw, inline", rawInline, thin, measure.AtMost(0.5)),
		timed("inline-c", "Raw, inline, against C", rawInline, c, measure.AtMost(3)),
		timed("pool", "Raw, pool", rawPool, thin, measure.AtMost(1)),
		{Name: "pool-cpu", Measure: "Raw, pool, CPU of all threads", Metric: cpuPerMessage, Ours: rawPool, Baselines: []*measure.Side{thin}},
		timed("lone-inline", "Raw, inline, one in flight on each", lone.side(raw, inline, fewConns), loneThin, measure.AtMost(0.65)),
		timed("lone-pool", "Raw, pool, one in flight on each", lone.side(raw, pool, fewConns), loneThin, measure.AtMost(1)),
		timed("lone-managed", "Managed, pool, one in flight on each", lone.side(managed, pool, fewConns), loneThin, none),
		timed("managed", "Managed, inline", managedInline, rawInline, measure.AtMost(1.3)),
		timed("managed-pool", "Managed, pool", managedPool, rawPool, measure.AtMost(1.3)),
		{Name: "group", Measure: "Managed, inline, message rate of a group of two loops over one loop", Metric: rate, HigherIsBetter: true,
			Ours: o.side(twoLoops, inline, fewConns), Baselines: []*measure.Side{managedInline}, Target: measure.AtLeast(1.7)},
		crowded("many-managed", "Managed, inline", managed, inline, managedInline, measure.AtMost(2)),
		crowded("many-managed-pool", "Managed, pool", managed, pool, managedPool, measure.AtMost(2)),
		crowded("many-raw", "Raw, inline", raw, inline, rawInline, measure.AtMost(2)),
		crowded("many-c", "The C loop itself", cLoop, inline, c, none),
		allocating("allocs-raw", "raw, inline", rawInline),
		allocating("allocs-managed", "managed, pool", managedPool),
		allocating("allocs-ud", "UD, pool, one peer", o.side(unicast, pool, 1)),
		allocating("allocs-multicast", "multicast, pool, one group", o.side(multicast, pool, 1)),
	}
}
