// Package loopback compares the soft provider with TCP frameworks. Each contender
// runs both the server and the client, in a process each.
package loopback

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

const (
	roundTrip     measure.Metric = "µs"
	roundTripTail measure.Metric = "µs p99"
	rate          measure.Metric = "msg/s"
	cpuPerMessage measure.Metric = "CPU µs"

	loadedConns = 64
	anyPort     = "127.0.0.1:0"
)

type stack string

const (
	standard stack = "net"
	gnetTCP  stack = "gnet"
	soft     stack = "soft"
)

type job struct {
	measure.Window
	echo.Mode
	Stack           stack
	Conns, InFlight int
	// Address is the server's, for the client.
	Address string
}

// report is what one process saw in the window. A server fills in only CPU.
type report struct {
	CPU, Elapsed, Tail time.Duration
	Messages           uint64
}

// Options describes the load.
type Options struct {
	InFlight int
	Polling  echo.Polling
}

// Rows lists the comparisons: those with a target, and then every polling mode, on all cores and on one.
func (o Options) Rows() []measure.Row {
	var rows, oneCoreRows []measure.Row
	for _, oneCore := range []bool{false, true} {
		var suffix, note string
		var env []string
		into := &rows
		if oneCore {
			suffix, note, env, into = "-1p", ", GOMAXPROCS=1", []string{"GOMAXPROCS=1"}, &oneCoreRows
		}
		for _, load := range o.loads() {
			side := func(s stack, mode echo.Mode, name string) *measure.Side {
				j := job{Stack: s, Mode: mode, Conns: load.conns, InFlight: load.inFlight}
				return &measure.Side{Name: name, Turn: func(ctx context.Context, w measure.Window) (measure.Sample, error) {
					j.Window = w
					return j.turn(ctx, env)
				}}
			}
			for _, rival := range []stack{standard, gnetTCP} {
				load.Baselines = append(load.Baselines, side(rival, echo.Mode{}, fmt.Sprintf("%s-%s%s", rival, load.Name, suffix)))
			}
			add := func(mode echo.Mode, name, what string, target measure.Target) {
				row := load.Row
				row.Name, row.Measure, row.Target = load.Name+"-"+name+suffix, load.Measure+", "+what+note, target
				row.Ours = side(soft, mode, "soft-"+row.Name)
				*into = append(*into, row)
			}
			for _, inline := range []bool{true, false} {
				mode := echo.Mode{Inline: inline, Polling: o.Polling}
				if !oneCore {
					add(mode, mode.Dispatch(), mode.Dispatch(), load.Target)
				}
				for _, mode.Polling = range echo.ExplicitPolling {
					add(mode, fmt.Sprintf("%s-%s", mode.Dispatch(), mode.Polling),
						fmt.Sprintf("%s, %s polling", mode.Dispatch(), mode.Polling), measure.Target{})
				}
			}
		}
	}
	return append(rows, oneCoreRows...)
}

// load is a pattern of traffic, and the row that its variants start from.
type load struct {
	measure.Row
	conns, inFlight int
}

func (o Options) loads() []load {
	return []load{
		{measure.Row{
			Name: "rtt", Measure: "Round trip", Target: measure.AtMost(1.25),
			Metric: roundTrip, Beside: []measure.Metric{roundTripTail, cpuPerMessage},
		}, 1, 1},
		{measure.Row{
			Name: "rate", Measure: fmt.Sprintf("%d connections × %d", loadedConns, o.InFlight), Target: measure.AtLeast(0.8),
			Metric: rate, Beside: []measure.Metric{cpuPerMessage}, HigherIsBetter: true,
		}, loadedConns, o.InFlight},
	}
}

func (j job) turn(ctx context.Context, env []string) (_ measure.Sample, err error) {
	server, err := Server.Start(ctx, j, env...)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	if err := server.Read(&j.Address); err != nil {
		return nil, err
	}
	client, err := Client.Start(ctx, j, env...)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, client.Close()) }()

	var warm bool
	if err := client.Read(&warm); err != nil {
		return nil, err
	}
	var served, seen report
	if err := errors.Join(server.Write(warm), server.Read(&served), client.Read(&seen)); err != nil {
		return nil, err
	}
	micros := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	messages := float64(seen.Messages)
	sample := measure.Sample{cpuPerMessage: micros(served.CPU+seen.CPU) / messages}
	if j.Conns == 1 {
		sample[roundTrip], sample[roundTripTail] = micros(seen.Elapsed)/messages, micros(seen.Tail)
	} else {
		sample[rate] = messages / seen.Elapsed.Seconds()
	}
	return sample, nil
}

// The children in which a turn runs.
var (
	Server = child.Role[job]{Name: "loopback server", Play: serve}
	Client = child.Role[job]{Name: "loopback client", Play: drive}
)
