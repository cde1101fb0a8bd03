package nulldev

import (
	"context"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

const (
	largeMessage                = 1 << 20
	cpuPerLarge  measure.Metric = "CPU µs"
)

type largeJob struct {
	measure.Window
	echo.Mode
	// OnlyCopies makes it the baseline.
	OnlyCopies bool
}

// LargeRole is the child in which a turn of LargeRows runs.
var LargeRole = child.Role[largeJob]{Name: "null device, large", Play: playLarge}

// LargeRows compares the CPU that a large message takes, at both its ends, with that of its two copies.
func (o Options) LargeRows() []measure.Row {
	side := func(name string, j largeJob) *measure.Side {
		return &measure.Side{Name: name, Turn: func(ctx context.Context, w measure.Window) (sample measure.Sample, err error) {
			j.Window = w
			err = LargeRole.Run(ctx, j, &sample, "LD_LIBRARY_PATH="+o.Dir)
			return sample, err
		}}
	}
	return []measure.Row{{
		Name: "large-cpu", Measure: "A 1 MiB message sent and received, less the device's time", Target: measure.AtMost(1.5),
		Metric: cpuPerLarge, Beside: []measure.Metric{allocations},
		Ours: side("large-pool", largeJob{Mode: echo.Mode{Polling: o.Polling}}), Baselines: []*measure.Side{side("two-copies", largeJob{OnlyCopies: true})},
	}}
}
