// Package loopback compares rdmaloop with TCP frameworks and other RDMA libraries on one
// host. Each contender runs both the server and the client, in a process each.
package loopback

import (
	"context"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	roundTrip     measure.Metric = "µs"
	roundTripTail measure.Metric = "µs p99"
	rate          measure.Metric = "msg/s"
	cpuPerMessage measure.Metric = "CPU µs"
	callerSleeps  measure.Metric = "caller sleeps"
	serverSleeps  measure.Metric = "server sleeps"
	callerCalls   measure.Metric = "caller system calls"
	callerCgo     measure.Metric = "caller cgo calls"

	loadedConns = 64
)

type stack string

const (
	standard stack = "net"
	gnetTCP  stack = "gnet"
	// These three are managed connections. Their clients send from OnMessage, from a
	// goroutine that awaits each echo, and from one that calls Poll before it does.
	callbacks    stack = "callbacks"
	requests     stack = "requests"
	polled       stack = "polled"
	streams      stack = "rdmanet"
	grpcOverTCP  stack = "grpc"
	grpcOverRDMA stack = "grpc-rdmanet"
)

type job struct {
	measure.Window
	echo.Mode
	Stack           stack
	Provider        verbs.ProviderName
	Host            string
	Conns, InFlight int
	// OneCPU pins both processes to the same CPU, with GOMAXPROCS=2. Idle runs them in the
	// scheduler's idle class, so that their polling leaves an emulated device its CPU.
	OneCPU, Idle bool
	// Address is the server's, for the client.
	Address string
}

// report is what one process saw in the window. A server fills in only its usage.
type report struct {
	measure.Usage
	Elapsed, Tail time.Duration
	Messages      uint64
}

// Options describes the load.
type Options struct {
	InFlight int
	Polling  echo.Polling
}

// Rows lists the comparisons on the embedded provider: those with a target, and then every polling mode.
func (o Options) Rows() []measure.Row {
	var (
		base    = job{Provider: verbs.Soft, Host: "127.0.0.1", Mode: echo.Mode{Polling: o.Polling}, Conns: 1, InFlight: 1}
		tcp     = base.side("net-rtt", standard)
		oneCPU  = base
		inline  = base
		loaded  = base
		none    measure.Target
		rivals  = []*measure.Side{tcp, base.side("gnet-rtt", gnetTCP)}
		rows    []measure.Row
		explore []measure.Row
	)
	oneCPU.OneCPU, inline.Inline = true, true
	loaded.Conns, loaded.InFlight = loadedConns, o.InFlight
	oneCPUTCP := oneCPU.side("net-rtt-1cpu", standard)
	rows = append(rows,
		base.timed("request", "A request from a goroutine, managed", requests, measure.AtMost(1.75), tcp),
		base.timed("request-poll", "The same, with Conn.Poll", polled, measure.AtMost(1.75), tcp),
		base.timed("request-rdmanet", "The same, rdmanet", streams, measure.AtMost(1.5), tcp),
		oneCPU.timed("request-1cpu", "A request from a goroutine, managed, both ends on one CPU", requests, none, oneCPUTCP),
		oneCPU.timed("request-rdmanet-1cpu", "The same, rdmanet", streams, measure.AtMost(1.5), oneCPUTCP),
		base.timed("grpc", "A unary gRPC call over rdmanet", grpcOverRDMA, none, base.side("grpc-tcp", grpcOverTCP)),
		base.timed("rtt-pool", "Round trip between callbacks, pool", callbacks, measure.AtMost(1.25), rivals...),
		inline.timed("rtt-inline", "The same, inline", callbacks, measure.AtMost(1.25), rivals...),
	)
	for _, suffix := range []string{"", "-1cpu"} {
		j, what := inline, "Default polling over PollEvents, inline"
		if j.OneCPU = suffix != ""; j.OneCPU {
			what += ", on one CPU"
		}
		events := j
		events.Polling = echo.Polling(loop.PollEvents)
		rows = append(rows, j.timed("polling"+suffix, what, callbacks, measure.AtMost(1.2), events.side("events"+suffix, callbacks)))
	}

	loadedRivals := []*measure.Side{loaded.side("net-rate", standard), loaded.side("gnet-rate", gnetTCP)}
	for _, isInline := range []bool{false, true} {
		lone, busy := base, loaded
		lone.Inline, busy.Inline = isInline, isInline
		what := fmt.Sprintf("%d connections × %d, %s", loadedConns, o.InFlight, busy.Dispatch())
		rows = append(rows, busy.rated("rate-"+busy.Dispatch(), what, measure.AtLeast(0.8), loadedRivals))
		for _, polling := range echo.ExplicitPolling {
			lone.Polling, busy.Polling = polling, polling
			name, note := fmt.Sprintf("%s-%s", busy.Dispatch(), polling), fmt.Sprintf(", %s polling", polling)
			explore = append(explore,
				lone.timed("rtt-"+name, "Round trip between callbacks, "+lone.Dispatch()+note, callbacks, none, rivals...),
				busy.rated("rate-"+name, what+note, none, loadedRivals))
		}
	}
	return append(rows, explore...)
}

// KernelRows lists the comparisons that have rdmaloop at both ends of the device with the address host.
func (o Options) KernelRows(host string) []measure.Row {
	base := job{Provider: verbs.RDMACore, Host: host, Mode: echo.Mode{Polling: o.Polling}, Conns: 1, InFlight: 1}
	busy := base
	busy.Mode, busy.Idle = echo.Mode{Inline: true, Polling: echo.Polling(loop.PollBusy)}, true
	tcp := base.side("net-rtt", standard)
	counted := func(name, what string, s stack) measure.Row {
		return measure.Row{
			Name: name, Measure: what, Ours: base.side(name, s), Baselines: []*measure.Side{tcp},
			Metric: callerSleeps, Beside: []measure.Metric{roundTrip, cpuPerMessage, callerCalls, callerCgo}, Target: measure.AtMost(3),
		}
	}
	var none measure.Target
	againstUCX := busy.timed("ucx", "Managed, inline and PollBusy, over UCX's tag_lat", callbacks, measure.AtMost(1), ucx(host))
	againstLibfabric := againstUCX
	againstLibfabric.Name, againstLibfabric.Measure = "libfabric", "The same, over libfabric's fi_pingpong"
	againstLibfabric.Baselines, againstLibfabric.Target = []*measure.Side{libfabric(host)}, none
	return []measure.Row{
		counted("sleeps", "A request from a goroutine, managed", requests),
		counted("sleeps-poll", "The same, with Conn.Poll", polled),
		counted("sleeps-rdmanet", "The same, rdmanet", streams),
		againstUCX, againstLibfabric,
	}
}

func (j job) side(name string, s stack) *measure.Side {
	j.Stack = s
	return &measure.Side{Name: name, Turn: func(ctx context.Context, w measure.Window) (measure.Sample, error) {
		j.Window = w
		return j.turn(ctx)
	}}
}

func (j job) timed(name, what string, s stack, target measure.Target, baselines ...*measure.Side) measure.Row {
	return measure.Row{
		Name: name, Measure: what, Ours: j.side(string(j.Provider)+"-"+name, s), Baselines: baselines, Target: target,
		Metric: roundTrip, Beside: []measure.Metric{roundTripTail, cpuPerMessage, callerSleeps, serverSleeps, callerCalls, callerCgo},
	}
}

func (j job) rated(name, what string, target measure.Target, baselines []*measure.Side) measure.Row {
	return measure.Row{
		Name: name, Measure: what, Ours: j.side(string(j.Provider)+"-"+name, callbacks), Baselines: baselines, Target: target,
		Metric: rate, Beside: []measure.Metric{cpuPerMessage}, HigherIsBetter: true,
	}
}
