// Package measure has the sides of a comparison take turns, and prints the outcome as Markdown or JSON.
package measure

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/pprof"
	"slices"
	"time"
)

// turnLimit ends a turn that hangs.
const turnLimit = 10 * time.Minute

// Metric is a quantity that a turn yields, named by its unit.
type Metric string

// These are the metrics that several parts share. The times are for one round trip, message or transfer.
const (
	Median      Metric = "µs median"
	Tail        Metric = "µs p99.9"
	CPU         Metric = "µs CPU"
	Rate        Metric = "a second"
	Bandwidth   Metric = "MB/s"
	Allocations Metric = "allocs"
)

// Sample is what one turn measured.
type Sample map[Metric]float64

// Side is one contender under one load. Rows that share a Side share its turns.
type Side struct {
	// Name is for progress lines and profiles, and Label for the table's column of baselines.
	Name, Label string
	Turn        func(context.Context, Window) (Sample, error)
}

// Window is the measured stretch of a turn.
type Window struct {
	Length time.Duration
	// Profile, if set, is the path of the CPU profile, less its extension.
	Profile string
}

// WarmUp is how long the load runs before the window opens.
func (w Window) WarmUp() time.Duration { return w.Length / 4 }

// StartProfile profiles this process until stop is called, if that was asked for.
func (w Window) StartProfile(suffix string) (stop func() error, err error) {
	if w.Profile == "" {
		return func() error { return nil }, nil
	}
	file, err := os.Create(w.Profile + suffix + ".prof")
	if err != nil {
		return nil, err
	}
	if err := pprof.StartCPUProfile(file); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return func() error {
		pprof.StopCPUProfile()
		return file.Close()
	}, nil
}

// Row is one line of the table.
type Row struct {
	Name, Case string
	// Metric is the one of which the ratio is taken, and Beside lists those to show with it.
	Metric         Metric
	Beside         []Metric
	Ours, Baseline *Side
}

// LatencyRow compares median round trips. It takes its name from ours, as the next two do.
func LatencyRow(what string, ours, baseline *Side) Row {
	return Row{ours.Name, what, Median, []Metric{Tail, CPU}, ours, baseline}
}

// RateRow compares how many things are done in a second.
func RateRow(what string, ours, baseline *Side) Row {
	return Row{ours.Name, what, Rate, []Metric{CPU}, ours, baseline}
}

// BandwidthRow compares how many bytes are moved in a second.
func BandwidthRow(what string, ours, baseline *Side) Row {
	return Row{ours.Name, what, Bandwidth, []Metric{CPU}, ours, baseline}
}

// Plan says how to run rows.
type Plan struct {
	Turns      int
	Length     time.Duration
	ProfileDir string
	// Progress gets a line for each turn.
	Progress io.Writer
}

// Results holds each side's samples, by round.
type Results map[*Side][]Sample

// Run gives every side of rows one turn in each round. Odd rounds go in reverse,
// so that a drift in the machine's speed favours nobody. A side that fails is left
// out of the results, and the others carry on.
func (p Plan) Run(ctx context.Context, rows []Row) (Results, error) {
	var sides []*Side
	for _, row := range rows {
		for _, side := range []*Side{row.Ours, row.Baseline} {
			if !slices.Contains(sides, side) {
				sides = append(sides, side)
			}
		}
	}
	results, failed := Results{}, map[*Side]bool{}
	var failures error
	for round := range p.Turns {
		for _, side := range sides {
			if failed[side] {
				continue
			}
			sample, err := p.turn(ctx, side)
			if ctx.Err() != nil {
				return nil, context.Cause(ctx)
			}
			if err != nil {
				fmt.Fprintf(p.Progress, "%d/%d %-20s failed: %v\n", round+1, p.Turns, side.Name, err)
				failed[side], failures = true, errors.Join(failures, fmt.Errorf("%s, turn %d: %w", side.Name, round+1, err))
				delete(results, side)
				continue
			}
			fmt.Fprintf(p.Progress, "%d/%d %-20s %s\n", round+1, p.Turns, side.Name, sample)
			results[side] = append(results[side], sample)
		}
		slices.Reverse(sides)
	}
	return results, failures
}

func (p Plan) turn(ctx context.Context, side *Side) (Sample, error) {
	window := Window{Length: p.Length}
	if p.ProfileDir != "" {
		window.Profile = filepath.Join(p.ProfileDir, side.Name)
	}
	limit := turnLimit + 2*p.Length
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the turn did not end within %v", limit))
	defer cancel()
	return side.Turn(ctx, window)
}
