// Package scale has one loop hold many managed connections, and reports what they cost it.
package scale

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync"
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

	concurrentDials = 32
)

type job struct {
	Provider verbs.ProviderName
	Address  string
	Conns    int
	Idle     time.Duration
}

// The children in which a turn runs.
var (
	Server = child.Role[job]{Name: "scale server", Play: serve}
	Client = child.Role[job]{Name: "scale client", Play: drive}
)

// Rows compares conns connections with a tenth as many.
func Rows(provider verbs.ProviderName, host string, conns int) []measure.Row {
	side := func(conns int) *measure.Side {
		j := job{Provider: provider, Address: net.JoinHostPort(host, "0"), Conns: conns}
		return &measure.Side{Name: fmt.Sprint("scale-", conns), Label: fmt.Sprint(conns, " connections"), Turn: j.turn}
	}
	return []measure.Row{{
		Name: "scale", Case: fmt.Sprintf("Go heap for each of %d idle managed connections, and what their loop holds", conns),
		Metric: heap, Beside: []measure.Metric{descriptors, goroutines, registered, idleCPU}, Ours: side(conns), Baseline: side(conns / 10),
	}}
}

func (j job) turn(ctx context.Context, w measure.Window) (sample measure.Sample, err error) {
	j.Idle = 5 * w.Length
	server, err := Server.Start(ctx, j)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	if err := server.Read(&j.Address); err != nil {
		return nil, err
	}
	client, err := Client.Start(ctx, j)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, client.Close()) }()
	var connected bool
	if err := client.Read(&connected); err != nil {
		return nil, err
	}
	err = errors.Join(server.Write(connected), server.Read(&sample))
	return sample, err
}

func serve(j job, parent child.Pipe) error {
	l := child.Must(loop.New(loop.Config{Provider: j.Provider}))
	listener := child.Must(qpactor.Listen(l, j.Address, qpactor.Config{}, echo.Handler()))
	empty := liveHeap()
	child.Check(parent.Write(listener.Addr().String()))
	if parent.Read(new(bool)) != nil {
		return nil // The client has failed, and says why.
	}
	time.Sleep(j.Idle / 2) // The last accepts are not idling.
	before := measure.Used()
	time.Sleep(j.Idle)
	used, stats := measure.Used().Since(before), l.Stats()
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
	runtime.GC() // A sync.Pool lets go in two steps.
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return float64(memory.HeapAlloc)
}

func drive(j job, parent child.Pipe) error {
	l := child.Must(loop.New(loop.Config{Provider: j.Provider}))
	var dialers sync.WaitGroup
	for first := range concurrentDials {
		dialers.Go(func() {
			for id := first; id < j.Conns; id += concurrentDials {
				echoOnce(l, j.Address, id)
			}
		})
	}
	dialers.Wait()
	child.Check(parent.Write(true))
	parent.AwaitEnd()
	return nil
}

// echoOnce dials a connection, checks an echo on it and leaves it open.
func echoOnce(l *loop.Loop, address string, id int) {
	messages, echoed := &echo.Stream{ID: uint32(id)}, make(chan error, 1)
	child.Must(qpactor.Dial(context.Background(), l, address, qpactor.Config{}, qpactor.Handler{
		OnOpen:    func(c *qpactor.Conn) { child.Check(c.Send(messages.Next())) },
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { echoed <- messages.Check(m.Data) },
		OnClose:   func(_ *qpactor.Conn, err error) { child.Exit(errors.Join(fmt.Errorf("connection %d ended", id), err)) },
	}))
	child.Check(<-echoed)
}
