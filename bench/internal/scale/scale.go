// Package scale has one loop hold many managed connections, and reports what they cost it.
package scale

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	heapTarget = 4 << 10
	// The runtime may add a few threads, and a few goroutines may be about to end.
	flatWithin = 8
)

// Options describes a run.
type Options struct {
	Provider verbs.ProviderName
	Host     string
	// Conns is the larger count. The smaller is a tenth of it.
	Conns int
	// Idle is how long the connections rest before each reading.
	Idle     time.Duration
	Progress io.Writer
}

// usage is the server's state.
type usage struct {
	Conns, FDs, Goroutines, Threads int
	Heap, Registered                int64
	// dialling is how long the client took to get there.
	dialling time.Duration
}

// Run prints a Markdown table. It fails if a connection is lost or an echo is wrong.
func (o Options) Run(ctx context.Context, w io.Writer) (err error) {
	server, err := Server.Start(ctx, job{o.Provider, net.JoinHostPort(o.Host, "0")})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	var address string
	if err := server.Read(&address); err != nil {
		return err
	}
	client, err := Client.Start(ctx, job{o.Provider, address})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()

	var readings [3]usage
	began := time.Now()
	for i, conns := range []int{0, o.Conns / 10, o.Conns} {
		u, idle := &readings[i], o.Idle
		if conns == 0 {
			idle = 0
		}
		if err := errors.Join(client.Write(conns), client.Read(&u.dialling)); err != nil {
			return err
		}
		if err := errors.Join(server.Write(idle), server.Read(u)); err != nil {
			return err
		}
		if u.Conns != conns {
			return fmt.Errorf("the server holds %d of %d connections", u.Conns, conns)
		}
		fmt.Fprintf(o.Progress, "%d connections after %v\n", conns, time.Since(began).Round(time.Millisecond))
	}
	o.print(w, readings[0], readings[1], readings[2])
	return nil
}

func (o Options) print(w io.Writer, empty, few, many usage) {
	fmt.Fprintf(w, "One loop on %s with managed connections that have each echoed a checked message, after %v idle.\n\n", o.Provider, o.Idle)
	measure.PrintHeader(w, "Server", fmt.Sprint(few.Conns, " connections"), fmt.Sprint(many.Conns, " connections"), "Target", "Result")
	line := func(what string, of func(usage) int64, target string, verdict func(few, many float64) string) {
		measure.PrintLine(w, what, fmt.Sprint(of(few)), fmt.Sprint(of(many)), target, verdict(float64(of(few)), float64(of(many))))
	}
	unjudged := func(_, _ float64) string { return "" }
	flat, staysFlat := fmt.Sprintf("at most %d more", flatWithin), func(few, many float64) string {
		return measure.AtMost(few + flatWithin).Verdict(many)
	}
	if fds := func(u usage) int64 { return int64(u.FDs) }; o.Provider == verbs.Soft {
		line("File descriptors, with a socket for each connection", fds, "", unjudged)
	} else {
		line("File descriptors", fds, flat, staysFlat)
	}
	line("Goroutines", func(u usage) int64 { return int64(u.Goroutines) }, flat, staysFlat)
	line("Threads", func(u usage) int64 { return int64(u.Threads) }, flat, staysFlat)
	line("Go heap per connection, bytes", func(u usage) int64 { return (u.Heap - empty.Heap) / int64(u.Conns) },
		fmt.Sprintf("≤ %d, and not rising", heapTarget),
		func(few, many float64) string { return measure.AtMost(min(few, heapTarget)).Verdict(many) })
	line("Registered memory per connection, bytes", func(u usage) int64 { return u.Registered / int64(u.Conns) },
		"not rising", func(few, many float64) string { return measure.AtMost(few).Verdict(many) })
	line("Registered memory in all, KiB", func(u usage) int64 { return u.Registered >> 10 }, "", unjudged)
	line("Time to dial the new ones and echo on all, ms", func(u usage) int64 { return u.dialling.Milliseconds() }, "", unjudged)
	fmt.Fprintln(w)
}
