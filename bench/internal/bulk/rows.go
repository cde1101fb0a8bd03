// Package bulk measures large transfers on default settings, with two in flight
// between two processes: against TCP on the embedded provider, and against UCX on the kernel's stack.
package bulk

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	rate        measure.Metric = "MB/s"
	allocations measure.Metric = "allocs"

	mib      = 1 << 20
	inFlight = 2
)

// way is how the bytes travel.
type way string

const (
	overTCP     way = "tcp"
	overRdmanet way = "rdmanet"
	bySend      way = "send"
	byRead      way = "read"
	byWrite     way = "write"
)

type job struct {
	measure.Window
	Way      way
	Size     int
	Provider verbs.ProviderName
	// Address is where the server listens: at first with port 0.
	Address string
}

// The children in which a turn runs.
var (
	Server = child.Role[job]{Name: "bulk server", Play: serve}
	Client = child.Role[job]{Name: "bulk client", Play: drive}
)

func side(provider verbs.ProviderName, host string, w way, size int) *measure.Side {
	return &measure.Side{Name: fmt.Sprintf("%s-%dm", w, size/mib), Turn: func(ctx context.Context, window measure.Window) (sample measure.Sample, err error) {
		j := job{window, w, size, provider, host + ":0"}
		server, err := Server.Start(ctx, j)
		if err != nil {
			return nil, err
		}
		if err = server.Read(&j.Address); err == nil {
			err = Client.Run(ctx, j, &sample)
		}
		return sample, errors.Join(err, server.Close())
	}}
}

func row(what string, ours, baseline *measure.Side, least float64) measure.Row {
	return measure.Row{
		Name: ours.Name, Measure: what, Metric: rate, Beside: []measure.Metric{allocations},
		Ours: ours, Baselines: []*measure.Side{baseline}, HigherIsBetter: true, Target: measure.AtLeast(least),
	}
}

// SoftRows compares the embedded provider with TCP.
func SoftRows() []measure.Row {
	on := func(w way, size int) *measure.Side { return side(verbs.Soft, "127.0.0.1", w, size) }
	tcp := on(overTCP, mib)
	return []measure.Row{
		row("Send of 1 MiB", on(bySend, mib), tcp, 0.6),
		row("Send of 16 MiB", on(bySend, 16*mib), on(overTCP, 16*mib), 0.6),
		row("rdmanet, writes of 1 MiB", on(overRdmanet, mib), tcp, 0.6),
		row("READ of 1 MiB between registered slices", on(byRead, mib), tcp, 0.85),
		row("WRITE of 1 MiB between registered slices", on(byWrite, mib), tcp, 0.85),
	}
}

// KernelRows compares the device that has the address host with UCX's tag_bw.
func KernelRows(host string) []measure.Row {
	ucx := &measure.Side{Name: "ucx-tag-bw", Turn: func(ctx context.Context, w measure.Window) (measure.Sample, error) {
		// It takes a count, not a time. This one suits an emulated device.
		return tagBandwidth(ctx, host, mib, max(int(w.Length/(25*time.Millisecond)), inFlight))
	}}
	return []measure.Row{
		row("Send of 1 MiB", side(verbs.RDMACore, host, bySend, mib), ucx, 0.9),
		row("READ of 1 MiB between registered slices", side(verbs.RDMACore, host, byRead, mib), ucx, 1),
	}
}
