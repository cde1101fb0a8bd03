// Package nulldev measures the framework's own cost, over a device that completes work at once.
package nulldev

import (
	"cmp"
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
	"github.com/rdmaloop/rdmaloop/loop"
)

//go:embed fixture
var sources embed.FS

const (
	timePerMessage measure.Metric = "ns"
	cpuPerMessage  measure.Metric = "ns CPU"
	// echoesInAll includes those before and after the window, for a tool that counts the whole process's work.
	echoesInAll measure.Metric = "echoes"
)

type server string

const (
	cLoop     server = "c"
	binding   server = "binding"
	raw       server = "raw"
	managed   server = "managed"
	packed    server = "packed"
	bareVerbs server = "verbs"
	twoLoops  server = "group"
	unicast   server = "ud"
)

var labels = map[server]string{cLoop: "C", binding: "a thin cgo binding"}

type job struct {
	measure.Window
	echo.Mode
	load
	Server server
}

// Role is the child in which a turn runs.
var Role = child.Role[job]{Name: "null device", Play: play}

// Options describes the load.
type Options struct {
	// Dir is where Build has put the null device.
	Dir       string
	ManyConns int
	Polling   echo.Polling
}

// Build compiles the null device into dir, under the names of both libraries.
func Build(ctx context.Context, dir string) error {
	const library = "libnulldev.so"
	return errors.Join(
		cbuild.Compile(ctx, sources, dir, "-shared", "-fPIC", "-Wl,-Bsymbolic,-z,defs", "-o", library,
			"fixture/baseline.c", "fixture/cm.c", "fixture/datapath.c", "fixture/verbs.c"),
		os.Symlink(library, filepath.Join(dir, "libibverbs.so.1")),
		os.Symlink(library, filepath.Join(dir, "librdmacm.so.1")),
	)
}

// load is how many connections there are, and how many messages each has in flight.
type load struct{ Conns, InFlight int }

func (l load) String() string { return fmt.Sprintf("%dx%d", l.Conns, l.InFlight) }

func (o Options) side(name string, s server, l load, mode echo.Mode) *measure.Side {
	return &measure.Side{Name: name, Label: cmp.Or(labels[s], "`"+name+"`"), Turn: func(ctx context.Context, w measure.Window) (sample measure.Sample, err error) {
		err = Role.Run(ctx, job{w, mode, l, s}, &sample, "LD_LIBRARY_PATH="+o.Dir)
		return sample, err
	}}
}

// Rows lists the comparisons.
func (o Options) Rows() []measure.Row {
	var (
		deep, shallow, lone, many = load{64, 8}, load{64, 1}, load{1, 1}, load{o.ManyConns, 8}
		inline                    = echo.Mode{Inline: true, Polling: o.Polling}
		sides                     = map[string]*measure.Side{}
		rows                      []measure.Row
	)
	side := func(s server, l load) *measure.Side {
		name := fmt.Sprintf("%s-%v", s, l)
		if sides[name] == nil {
			sides[name] = o.side(name, s, l, inline)
		}
		return sides[name]
	}
	add := func(name, what string, ours, baseline *measure.Side) {
		rows = append(rows, measure.Row{
			Name: name, Case: what, Metric: timePerMessage, Beside: []measure.Metric{cpuPerMessage},
			Ours: ours, Baseline: baseline,
		})
	}
	inlineAndPool := func(what string, ours *measure.Side, s server, l load, polling echo.Polling) {
		add(ours.Name, what, ours, side(cLoop, l))
		add(ours.Name+"-pool", "The same, on the pool", o.side(ours.Name+"-pool", s, l, echo.Mode{Polling: polling}), ours)
	}
	busy := echo.Mode{Inline: true, Polling: echo.Polling(loop.PollBusy)}
	inlineAndPool("Raw, 64 connections with 8 messages in flight on each", side(raw, deep), raw, deep, o.Polling)
	inlineAndPool("Raw, 64 connections with 1 on each", side(raw, shallow), raw, shallow, o.Polling)
	inlineAndPool("Managed, 64 connections with 8 on each", side(managed, deep), managed, deep, o.Polling)
	inlineAndPool("Managed, 64 connections with 1 on each", side(managed, shallow), managed, shallow, o.Polling)
	inlineAndPool("Raw, one connection with one message, `PollBusy`", o.side("raw-1x1-busy", raw, lone, busy), raw, lone, busy.Polling)
	inlineAndPool("Raw, one connection with one message", side(raw, lone), raw, lone, o.Polling)
	add("binding-64x8", "Raw, 64 × 8", side(raw, deep), side(binding, deep))
	add("binding-64x1", "Raw, 64 × 1", side(raw, shallow), side(binding, shallow))
	add("packed-64x8", "Managed, 64 × 8, with peers that pack their messages", side(packed, deep), side(binding, deep))
	add("verbs-64x8", "Package `verbs` used directly, 64 × 8", side(bareVerbs, deep), side(binding, deep))
	add("ud-1x8", "A UD endpoint with 8 datagrams in flight, beside one connection", side(unicast, load{1, 8}), side(cLoop, load{1, 8}))
	add("group", "Managed, 64 × 8, a group of two loops", side(twoLoops, deep), side(managed, deep))
	add("many-raw", fmt.Sprintf("Raw, %d connections with 8 on each", many.Conns), side(raw, many), side(cLoop, many))
	add("many-managed", "The same, managed", side(managed, many), side(cLoop, many))
	return rows
}
