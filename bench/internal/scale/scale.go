// Package scale has one loop hold many managed connections, and reports what they cost it.
package scale

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	heap        measure.Metric = "bytes"
	descriptors measure.Metric = "descriptors"
	goroutines  measure.Metric = "goroutines"
	registered  measure.Metric = "KiB registered"
	idleCPU     measure.Metric = "% of a CPU"
)

type job struct {
	Provider verbs.ProviderName
	Host     string
	Conns    int
	// Idle is how long the server's CPU time is measured.
	Idle time.Duration
}

// Roles are the children in which a turn runs.
var Roles = child.Pair[job]{
	Server: child.Role[job]{Name: "scale server", Play: serve},
	Client: child.Role[job]{Name: "scale client", Play: drive},
}

// Rows compares conns connections with a tenth as many.
func Rows(provider verbs.ProviderName, host string, conns int) []measure.Row {
	side := func(conns int) *measure.Side {
		j := job{Provider: provider, Host: host, Conns: conns}
		return &measure.Side{Name: fmt.Sprint("scale-", conns), Label: fmt.Sprint(conns, " connections"), Turn: j.turn}
	}
	return []measure.Row{{
		Name:     "scale",
		Case:     fmt.Sprintf("Go heap for each of %d idle managed connections, and what their loop holds", conns),
		Metric:   heap,
		Beside:   []measure.Metric{descriptors, goroutines, registered, idleCPU},
		Ours:     side(conns),
		Baseline: side(conns / 10),
	}}
}

func (j job) turn(ctx context.Context, w measure.Window) (sample measure.Sample, err error) {
	j.Idle = 5 * w.Length
	err = Roles.Run(ctx, j, child.Placement{}, func(server, _ *child.Process) error {
		if err := server.Write(true); err != nil {
			return err
		}
		return server.Read(&sample)
	})
	return sample, err
}

func serve(j job, parent child.Pipe) error {
	l := child.Must(loop.New(loop.Config{Provider: j.Provider}))
	listener := child.Must(qpactor.Listen(l, net.JoinHostPort(j.Host, "0"), qpactor.Config{}, echo.Handler()))
	empty := liveHeap()
	child.Check(parent.Write(listener.Addr().String()))
	var connected bool
	if parent.Read(&connected) != nil {
		return nil // The client has failed, and says why.
	}
	time.Sleep(j.Idle / 2) // Let the work of the last accepts end.
	before := measure.Used()
	time.Sleep(j.Idle)
	used := measure.Used().Since(before)
	stats := l.Stats()
	if stats.Conns != j.Conns {
		return fmt.Errorf("the server holds %d of %d connections", stats.Conns, j.Conns)
	}
	child.Check(parent.Write(measure.Sample{
		heap:        (liveHeap() - empty) / float64(j.Conns),
		descriptors: float64(len(child.Must(os.ReadDir("/proc/self/fd")))),
		goroutines:  float64(runtime.NumGoroutine()),
		registered:  float64(stats.RegisteredBytes >> 10),
		idleCPU:     100 * used.CPU.Seconds() / used.Elapsed.Seconds(),
	}))
	parent.AwaitEnd()
	return nil
}

func liveHeap() float64 {
	runtime.GC()
	runtime.GC() // It takes two collections to empty a sync.Pool.
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return float64(memory.HeapAlloc)
}

func drive(j job, parent child.Pipe) error {
	var address string
	child.Check(parent.Read(&address))
	l := child.Must(loop.New(loop.Config{Provider: j.Provider}))
	echo.OpenIdle(l, address, j.Conns)
	child.Check(parent.Write(true))
	parent.AwaitEnd()
	return nil
}
