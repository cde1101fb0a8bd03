// Package calls compares package rpc with bare connections and with grpc-go. The server and the client have a process each.
package calls

import (
	"context"
	"errors"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	meanTime     measure.Metric = "µs"
	medianTime   measure.Metric = "µs median"
	rate         measure.Metric = "calls/s"
	bandwidth    measure.Metric = "MB/s"
	bulkRate     measure.Metric = "MB/s of bulk"
	clientAllocs measure.Metric = "client allocs"
	serverAllocs measure.Metric = "server allocs"
)

// load names what a client does, and with that which server it needs.
type load string

const (
	bareEcho   load = "bare-echo"
	bareRead   load = "bare-read"
	grpcEcho   load = "grpc-echo"
	callEcho   load = "call"
	inlineEcho load = "call-inline"
	fetch      load = "fetch"
	// These time a 4 KiB call beside four fetches of 16 MiB.
	besideMessages load = "beside-message"
	besideRegions  load = "beside-region"
)

// Options says where the rows run.
type Options struct {
	Provider verbs.ProviderName
	Host     string
	Polling  echo.Polling
}

type job struct {
	measure.Window
	Options
	Load    load
	Callers int
	// Apart gives the timed calls a client of their own.
	Apart bool
	// Address is the server's, for the client.
	Address string
}

// Server and Client are the two processes of a turn.
var (
	Server = child.Role[job]{Name: "calls-server", Play: serve}
	Client = child.Role[job]{Name: "calls-client", Play: drive}
)

// Rows lists the comparisons. On the kernel's stack those are the round trips.
func (o Options) Rows() []measure.Row {
	side := func(name string, j job) *measure.Side {
		j.Options, j.Callers = o, max(j.Callers, 1)
		return &measure.Side{Name: name, Turn: j.turn}
	}
	median := []measure.Metric{medianTime}
	bare := []*measure.Side{side("bare", job{Load: bareEcho})}
	call, inline := side("call", job{Load: callEcho}), side("call-inline", job{Load: inlineEcho})
	rows := []measure.Row{
		{Name: "call", Measure: "64-byte call over a bare round trip", Metric: meanTime, Beside: median, Ours: call, Baselines: bare, Target: measure.AtMost(1.2)},
		{Name: "call-inline", Measure: "The same, with HandleInline", Metric: meanTime, Beside: median, Ours: inline, Baselines: bare, Target: measure.AtMost(1.2)},
	}
	if o.Provider != verbs.Soft {
		return rows
	}
	beside := func(l load, how string) measure.Row {
		return measure.Row{
			Name: string(l), Measure: "4 KiB call beside four 16 MiB fetches " + how + ", over a second client's",
			Metric: meanTime, Beside: []measure.Metric{medianTime, bulkRate}, Target: measure.AtMost(2),
			Ours: side(string(l), job{Load: l}), Baselines: []*measure.Side{side(string(l)+"-apart", job{Load: l, Apart: true})},
		}
	}
	return append(rows, measure.Row{
		Name: "rate", Measure: "Calls from 64 goroutines, over grpc-go on TCP", Metric: rate, HigherIsBetter: true, Target: measure.AtLeast(3),
		Ours: side("rate", job{Load: callEcho, Callers: 64}), Baselines: []*measure.Side{side("grpc", job{Load: grpcEcho, Callers: 64})},
	}, measure.Row{
		Name: "fetch", Measure: "1 MiB fetch into the caller's region, over a bare READ", Metric: bandwidth, Beside: median, HigherIsBetter: true, Target: measure.AtLeast(0.9),
		Ours: side("fetch", job{Load: fetch}), Baselines: []*measure.Side{side("read", job{Load: bareRead})},
	}, beside(besideMessages, "in the message"), beside(besideRegions, "into a region"))
}

func (j job) turn(ctx context.Context, w measure.Window) (sample measure.Sample, err error) {
	j.Window = w
	server, err := Server.Start(ctx, j)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	if err := server.Read(&j.Address); err != nil {
		return nil, err
	}
	if err := Client.Run(ctx, j, &sample); err != nil {
		return nil, err
	}
	var allocs float64
	if err := errors.Join(server.Write(true), server.Read(&allocs)); err != nil {
		return nil, err
	}
	if _, counted := sample[clientAllocs]; counted {
		sample[serverAllocs] = allocs
	}
	return sample, nil
}
