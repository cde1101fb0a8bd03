// Package pair compares rdmaloop with TCP frameworks, gRPC and UCX on one host.
// Each contender runs both the server and the client, in a process each.
package pair

import (
	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/bench/internal/ucx"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	callerSleeps measure.Metric = "sleeps"
	serverSleeps measure.Metric = "server sleeps"

	mib = 1 << 20
)

// Options says where the rows run.
type Options struct {
	Provider verbs.ProviderName
	Host     string
	// Polling is for the rows that name no mode.
	Polling echo.Polling
}

// lone is one small message in flight.
func (o Options) lone() job {
	return job{Provider: o.Provider, Host: o.Host, Mode: echo.Mode{Polling: o.Polling}, Callers: 1, InFlight: 1, Size: echo.MessageSize}
}

func (j job) with(callers, inFlight, size int) job {
	j.Callers, j.InFlight, j.Size = callers, inFlight, size
	return j
}

func (j job) inline() job {
	j.Inline = true
	return j
}

func (j job) side(name string, s stack) *measure.Side { return j.baseline(name, "", s) }

func (j job) baseline(name, label string, s stack) *measure.Side {
	j.Stack = s
	return &measure.Side{Name: name, Label: label, Turn: j.turn}
}

// MessageRows compares small messages with TCP's.
func (o Options) MessageRows() []measure.Row {
	lone, loaded := o.lone(), o.lone().with(64, 8, echo.MessageSize)
	oneCPU := lone
	oneCPU.OneCPU = true
	events := oneCPU
	events.Polling = echo.Polling(loop.PollEvents)
	netConn := lone.baseline("net", "`net.Conn`", overTCP)
	gnetLone, gnetLoaded := lone.baseline("gnet-rtt", "gnet", gnetOverTCP), loaded.baseline("gnet-rate", "gnet", gnetOverTCP)
	return []measure.Row{
		measure.LatencyRow("A request from a goroutine, which waits on a channel", lone.side("request", requests), netConn),
		measure.LatencyRow("The same, with `Conn.Poll`", lone.side("request-poll", polled), netConn),
		measure.LatencyRow("The same, over rdmanet", lone.side("request-rdmanet", overRdmanet), netConn),
		measure.LatencyRow("As `request`, with both ends on one CPU", oneCPU.side("request-1cpu", requests), oneCPU.baseline("net-1cpu", "`net.Conn`", overTCP)),
		measure.LatencyRow("A unary gRPC call over rdmanet", lone.side("grpc", grpcOverRdmanet), lone.baseline("grpc-tcp", "over TCP", grpcOverTCP)),
		measure.LatencyRow("A round trip between callbacks", lone.side("rtt-pool", callbacks), gnetLone),
		measure.LatencyRow("The same, with both ends on one CPU", oneCPU.side("polling-1cpu", callbacks), events.baseline("events-1cpu", "`PollEvents`", callbacks)),
		{
			Name: "bystander", Case: "As `rtt-pool`, beside a connection whose handler blocks for 5 ms on one request in 10",
			Metric: measure.Tail, Beside: []measure.Metric{measure.Median, measure.CPU},
			Ours: lone.side("bystander", blockingNeighbour), Baseline: lone.baseline("quick-neighbour", "if it never blocks", quickNeighbour),
		},
		measure.RateRow("Echoes on 64 connections with 8 in flight on each", loaded.side("rate-pool", callbacks), gnetLoaded),
		measure.RateRow("The same, `Inline`", loaded.inline().side("rate-inline", callbacks), gnetLoaded),
	}
}

// DeviceRows compares small messages with UCX's, and datagrams with cDatagrams.
func (o Options) DeviceRows(cDatagrams *measure.Side) []measure.Row {
	lone, busy := o.lone(), o.lone().inline()
	busy.Polling, busy.Placement = echo.Polling(loop.PollBusy), child.Placement{Pinned: true, Spins: true}
	netConn := lone.baseline("net", "`net.Conn` over TCP", overTCP)
	sleeps := func(what string, ours *measure.Side) measure.Row {
		beside := []measure.Metric{measure.Median, measure.Tail, measure.CPU}
		return measure.Row{Name: ours.Name, Case: what, Metric: callerSleeps, Beside: beside, Ours: ours, Baseline: netConn}
	}
	return []measure.Row{
		measure.RateRow("A stream of messages from a goroutine", lone.side("stream", stream), ucx.Bandwidth(o.Host, ucx.Send, echo.MessageSize, 0)),
		measure.LatencyRow("A round trip, `Inline` and `PollBusy`, pinned", busy.side("ucx", callbacks), ucx.Latency(o.Host, echo.MessageSize)),
		measure.LatencyRow("The same with datagrams", busy.side("ud", datagrams), cDatagrams),
		sleeps("The caller's thread sleeps for a request from a goroutine", lone.side("sleeps", requests)),
		sleeps("The same, with `Conn.Poll`", lone.side("sleeps-poll", polled)),
		sleeps("The same, over rdmanet", lone.side("sleeps-rdmanet", overRdmanet)),
	}
}

// LargeRows compares large transfers, two in flight: with TCP on the embedded provider, and with UCX on a device.
func (o Options) LargeRows() []measure.Row {
	const inFlight = 2
	twoSided, huge, shared := o.lone().with(1, inFlight, mib), o.lone().with(1, inFlight, 16*mib), o.lone().with(inFlight, 1, mib)
	likeSend := twoSided.baseline("tcp-1m", "TCP", blocksOverTCP)
	likeRead := likeSend
	if o.Provider != verbs.Soft {
		likeSend, likeRead = ucx.Bandwidth(o.Host, ucx.Send, mib, inFlight), ucx.Bandwidth(o.Host, ucx.Get, mib, inFlight)
	}
	rows := []measure.Row{
		measure.BandwidthRow("`Send` of 1 MiB, two in flight", twoSided.side("send-1m", sends), likeSend),
		measure.BandwidthRow("READ of 1 MiB between registered slices, two in flight", shared.side("read-1m", reads), likeRead),
	}
	if o.Provider != verbs.Soft {
		return rows
	}
	return append(rows,
		measure.BandwidthRow("WRITE of 1 MiB between registered slices, two in flight", shared.side("write-1m", writes), likeSend),
		measure.BandwidthRow("Writes of 1 MiB over rdmanet, two in flight", twoSided.side("rdmanet-1m", blocksOverRdmanet), likeSend),
		measure.BandwidthRow("`Send` of 16 MiB, two in flight", huge.side("send-16m", sends), huge.baseline("tcp-16m", "TCP", blocksOverTCP)),
	)
}

// CallRows compares package rpc with bare connections and, on the embedded provider, with gRPC.
func (o Options) CallRows() []measure.Row {
	lone, crowd, large := o.lone(), o.lone().with(64, 1, echo.MessageSize), o.lone().with(1, 1, mib)
	bare := lone.baseline("bare", "a bare round trip with `Conn.Poll`", polled)
	rows := []measure.Row{
		measure.LatencyRow("An rpc call, with `Handle`", lone.side("call", calls), bare),
		measure.LatencyRow("The same, with `HandleInline`", lone.side("call-inline", inlineCalls), bare),
	}
	if o.Provider != verbs.Soft {
		return rows
	}
	return append(rows,
		measure.RateRow("rpc calls from 64 goroutines", crowd.side("rate", calls), crowd.baseline("grpc-rate", "grpc-go over TCP", grpcOverTCP)),
		measure.BandwidthRow("An rpc fetch of 1 MiB into the caller's region", large.side("fetch", fetches), large.baseline("read", "a bare READ", reads)),
	)
}
