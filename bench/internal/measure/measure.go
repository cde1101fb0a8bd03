// Package measure compares two sides, and prints the outcome as Markdown or JSON.
//
// A [Row] names the sides, and [Plan.Run] has them take turns. Each turn yields a [Sample].
package measure

import (
	"context"
	"errors"
	"os"
	"runtime/pprof"
	"time"
)

// Metric is a quantity that a turn yields, named by its unit.
type Metric string

// These are the metrics that several parts share. The times are for one round trip, message or
// transfer.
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

// SetRate records how many messages of size bytes were moved in a second, as both Rate and
// Bandwidth.
func (s Sample) SetRate(rate float64, size int) {
	const megabyte = 1e6
	s[Rate] = rate
	s[Bandwidth] = rate * float64(size) / megabyte
}

// Micros converts seconds to the unit of the metrics that are times.
func Micros(seconds float64) float64 { return 1e6 * seconds }

// Side is one contender under one load. Rows that share a Side share its turns.
type Side struct {
	// Name is for progress lines and profiles, and Label for the table's column of baselines.
	Name, Label string
	// Turn runs the load once, and measures it.
	Turn func(context.Context, Window) (Sample, error)
}

// Window is the measured stretch of a turn.
type Window struct {
	Length time.Duration
	// Profile, if set, is the path of the CPU profile, less its extension.
	Profile string
}

// WarmUp is how long the load runs before the window opens.
func (w Window) WarmUp() time.Duration { return w.Length / 4 }

// StartProfile profiles this process until stop is called. It does nothing if Profile is empty.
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

// Row is one comparison, and one line of a table.
type Row struct {
	// Name selects the row on the command line. Case describes it, and must make sense on its own,
	// because a row is not always shown beside the same others.
	Name, Case string
	// Metric is the one whose ratio is taken, and Beside lists those to show with it.
	Metric         Metric
	Beside         []Metric
	Ours, Baseline *Side
	// Rival, if set, is a second baseline. The ratio is then taken with the one whose Metric, which
	// must be a time, is lower.
	Rival *Side
}

// NewRow compares the sides by metric. The row takes the name of ours.
func NewRow(what string, ours, baseline *Side, metric Metric, beside ...Metric) Row {
	return Row{Name: ours.Name, Case: what, Metric: metric, Beside: beside, Ours: ours, Baseline: baseline}
}

// LatencyRow compares median round trips.
func LatencyRow(what string, ours, baseline *Side) Row {
	return NewRow(what, ours, baseline, Median, Tail, CPU)
}

// OrIfFaster returns the row with a second baseline.
func (r Row) OrIfFaster(rival *Side) Row {
	r.Rival = rival
	return r
}

func (r Row) sides() []*Side {
	if r.Rival == nil {
		return []*Side{r.Ours, r.Baseline}
	}
	return []*Side{r.Ours, r.Baseline, r.Rival}
}

// RateRow compares how many things are done in a second.
func RateRow(what string, ours, baseline *Side) Row { return NewRow(what, ours, baseline, Rate, CPU) }

// BandwidthRow compares how many bytes are moved in a second.
func BandwidthRow(what string, ours, baseline *Side) Row {
	return NewRow(what, ours, baseline, Bandwidth, CPU)
}
