// Package nulldev measures the framework's own cost, over a device that completes work at once.
//
// The device is the null data path of internal/testenv/imitation. This file lists the comparisons,
// and turn.go is what the child process does for one turn.
package nulldev

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/loop"
)

const (
	timePerMessage measure.Metric = "ns"
	cpuPerMessage  measure.Metric = "ns CPU"
	// echoesInAll includes the echoes before and after the window. It serves a tool that counts the
	// work of the whole process.
	echoesInAll measure.Metric = "echoes"
)

// server names an echo server, so that a job can carry the choice to a child.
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

var labels = map[server]string{cLoop: "C", binding: "cgo binding"}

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
	// Dir is where the null device has been built.
	Dir string
	// ManyConns is the number of connections in the largest rows.
	ManyConns int
	// Polling is for the rows that name no mode.
	Polling echo.Polling
}

// load is how many connections there are, and how many messages each has in flight.
type load struct{ Conns, InFlight int }

func (l load) String() string { return fmt.Sprintf("%dx%d", l.Conns, l.InFlight) }

// sides makes each side once, so that the rows that name it share its turns.
type sides struct {
	Options
	made map[string]*measure.Side
}

// side names the side after its server and load, with the suffix added.
func (s sides) side(srv server, l load, suffix string, mode echo.Mode) *measure.Side {
	name := fmt.Sprintf("%s-%v%s", srv, l, suffix)
	if side, ok := s.made[name]; ok {
		return side
	}
	turn := func(ctx context.Context, w measure.Window) (sample measure.Sample, err error) {
		err = Role.Run(ctx, job{Window: w, Mode: mode, load: l, Server: srv}, &sample, "LD_LIBRARY_PATH="+s.Dir)
		return sample, err
	}
	s.made[name] = &measure.Side{Name: name, Label: cmp.Or(labels[srv], "`"+name+"`"), Turn: turn}
	return s.made[name]
}

func (s sides) inline(srv server, l load) *measure.Side {
	return s.side(srv, l, "", echo.Mode{Inline: true, Polling: s.Polling})
}

// inlineAndPool returns two rows. One compares Inline with C, and the other the pool with Inline.
func (s sides) inlineAndPool(what string, srv server, l load, suffix string, polling echo.Polling) []measure.Row {
	inline := s.side(srv, l, suffix, echo.Mode{Inline: true, Polling: polling})
	pool := s.side(srv, l, suffix+"-pool", echo.Mode{Polling: polling})
	return []measure.Row{
		timeRow(inline.Name, what, inline, s.inline(cLoop, l)),
		timeRow(pool.Name, what+", on the pool", pool, inline),
	}
}

func timeRow(name, what string, ours, baseline *measure.Side) measure.Row {
	row := measure.NewRow(what, ours, baseline, timePerMessage, cpuPerMessage)
	row.Name = name
	return row
}

// Rows lists the comparisons.
func (o Options) Rows() []measure.Row {
	var (
		s = sides{Options: o, made: map[string]*measure.Side{}}

		deep      = load{Conns: 64, InFlight: 8}
		shallow   = load{Conns: 64, InFlight: 1}
		lone      = load{Conns: 1, InFlight: 1}
		datagrams = load{Conns: 1, InFlight: 8}
		many      = load{Conns: o.ManyConns, InFlight: 8}

		manyText = fmt.Sprintf("%d × %d", many.Conns, many.InFlight)
	)
	return slices.Concat(
		s.inlineAndPool("Raw, 64 × 8", raw, deep, "", o.Polling),
		s.inlineAndPool("Raw, 64 × 1", raw, shallow, "", o.Polling),
		s.inlineAndPool("Managed, 64 × 8", managed, deep, "", o.Polling),
		s.inlineAndPool("Managed, 64 × 1", managed, shallow, "", o.Polling),
		s.inlineAndPool("Raw, 1 × 1, `PollBusy`", raw, lone, "-busy", echo.Polling(loop.PollBusy)),
		s.inlineAndPool("Raw, 1 × 1", raw, lone, "", o.Polling),
		[]measure.Row{
			timeRow("binding-64x8", "Raw, 64 × 8", s.inline(raw, deep), s.inline(binding, deep)),
			timeRow("binding-64x1", "Raw, 64 × 1", s.inline(raw, shallow), s.inline(binding, shallow)),
			timeRow("packed-64x8", "Managed, 64 × 8, packed", s.inline(packed, deep), s.inline(binding, deep)),
			timeRow("verbs-64x8", "Package `verbs` alone, 64 × 8", s.inline(bareVerbs, deep), s.inline(binding, deep)),
			timeRow("ud-1x8", "A UD endpoint, 1 × 8, against one connection",
				s.inline(unicast, datagrams), s.inline(cLoop, datagrams)),
			timeRow("group", "Managed, 64 × 8, on two loops", s.inline(twoLoops, deep), s.inline(managed, deep)),
			timeRow("many-raw", "Raw, "+manyText, s.inline(raw, many), s.inline(cLoop, many)),
			timeRow("many-managed", "Managed, "+manyText, s.inline(managed, many), s.inline(cLoop, many)),
		},
	)
}
