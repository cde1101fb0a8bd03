// Package pair compares rdmaloop with TCP frameworks, gRPC and UCX on one host. Each contender runs
// both the server and the client, in a process each.
//
// This file lists the comparisons. turn.go is what the parent does for one turn, ends.go is what
// the two children do, and stacks.go leads to each contender.
package pair

import (
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/link"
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
	// Carrier is what must carry the busy connections. verbs.CarrierTCPOff turns shared memory off.
	Carrier verbs.Carrier
}

// load returns a job on which each caller keeps inFlight messages of size bytes in flight.
func (o Options) load(callers, inFlight, size int) job {
	return job{
		Provider: o.Provider, Host: o.Host, Carrier: o.Carrier, Mode: echo.Mode{Polling: o.Polling},
		Callers: callers, InFlight: inFlight, Size: size,
	}
}

// lone returns a job with one small message in flight.
func (o Options) lone() job { return o.load(1, 1, echo.MessageSize) }

func (j job) inline() job {
	j.Inline = true
	return j
}

func (j job) polling(mode loop.Polling) job {
	j.Polling = echo.Polling(mode)
	return j
}

func (j job) placed(at child.Placement) job {
	j.Placement = at
	return j
}

func (j job) side(name string, s stack) *measure.Side { return j.baseline(name, "", s) }

func (j job) baseline(name, label string, s stack) *measure.Side {
	j.Stack = s
	return &measure.Side{Name: name, Label: label, Turn: j.turn}
}

// againstSockets returns a func that makes a row. It compares a round trip with the faster of TCP's
// and a Unix socket's under this job.
func (j job) againstSockets(suffix string) func(what string, ours *measure.Side) measure.Row {
	tcp := j.baseline("net"+suffix, "TCP", overTCP)
	unix := j.baseline("unix"+suffix, "a Unix socket", overUnix)
	return func(what string, ours *measure.Side) measure.Row {
		return measure.LatencyRow(what, ours, tcp).OrIfFaster(unix)
	}
}

// MessageRows compares small messages with those of sockets. One row has idle connections too.
func (o Options) MessageRows(idle int) []measure.Row {
	lone := o.lone()
	oneCPU := lone.placed(child.Placement{OneCPU: true})
	loaded := o.load(64, 8, echo.MessageSize)
	few := o.load(4, 1, echo.MessageSize)
	crowded := few
	crowded.Idle = idle
	socketRow := lone.againstSockets("")
	oneCPURow := oneCPU.againstSockets("-1cpu")
	gnetLoaded := loaded.baseline("gnet-rate", "gnet", gnetOverTCP)
	callsRow := func(what, name string, ours, baseline stack) measure.Row {
		return measure.NewRow(what, lone.side(name, ours), lone.baseline(name+"-tcp", "over TCP", baseline),
			measure.Rate, measure.Median, measure.CPU)
	}
	return []measure.Row{
		socketRow("A request over rdmanet", lone.side("request-rdmanet", overRdmanet)),
		socketRow("A request over rdmanet, with `PollEvents`",
			lone.polling(loop.PollEvents).side("rdmanet-events", overRdmanet)),
		oneCPURow("A request over rdmanet, on one CPU", oneCPU.side("rdmanet-1cpu", overRdmanet)),
		socketRow("A request that waits on a channel", lone.side("request", requests)),
		oneCPURow("A request that waits on a channel, on one CPU", oneCPU.side("request-1cpu", requests)),
		socketRow("A request with `Conn.Poll`", lone.side("request-poll", polled)),
		callsRow("Unary gRPC calls over rdmanet, one at a time", "grpc", grpcOverRdmanet, grpcOverTCP),
		callsRow("net/http requests over rdmanet, one at a time", "http", httpOverRdmanet, httpOverTCP),
		measure.LatencyRow("A round trip between callbacks",
			lone.side("rtt-pool", callbacks), lone.baseline("gnet-rtt", "gnet", gnetOverTCP)),
		measure.LatencyRow("A round trip between callbacks, on one CPU",
			oneCPU.side("polling-1cpu", callbacks),
			oneCPU.polling(loop.PollEvents).baseline("events-1cpu", "`PollEvents`", callbacks)),
		measure.NewRow("A round trip beside a handler that blocks",
			lone.side("bystander", blockingNeighbour),
			lone.baseline("quick-neighbour", "if it never blocks", quickNeighbour),
			measure.Tail, measure.Median, measure.CPU),
		measure.RateRow("Echoes, 64 × 8", loaded.side("rate-pool", callbacks), gnetLoaded),
		measure.RateRow("Echoes, 64 × 8, `Inline`", loaded.inline().side("rate-inline", callbacks), gnetLoaded),
		measure.RateRow(fmt.Sprintf("Echoes, 4 × 1, beside %d idle connections", idle),
			crowded.side("beside-idle", callbacks), few.baseline("no-idle", "with none", callbacks)),
	}
}

// SpinningRows compares the shortest round trip with that of UCX's shared memory.
func (o Options) SpinningRows() []measure.Row {
	busy := o.lone().inline().polling(loop.PollBusy)
	return []measure.Row{
		measure.LatencyRow("A round trip, `Inline`, `PollBusy`",
			busy.side("ucx", callbacks), ucx.Latency(o.Host, ucx.SharedMemory, echo.MessageSize)),
	}
}

// DeviceRows compares small messages with those of UCX, and datagrams with the side cDatagrams.
func (o Options) DeviceRows(cDatagrams *measure.Side) []measure.Row {
	lone := o.lone()
	busy := lone.inline().polling(loop.PollBusy).placed(child.Placement{Pinned: true, Spins: true})
	netConn := lone.baseline("net", "`net.Conn` over TCP", overTCP)
	sleepsRow := func(what string, ours *measure.Side) measure.Row {
		return measure.NewRow(what, ours, netConn, callerSleeps, measure.Median, measure.Tail, measure.CPU)
	}
	return []measure.Row{
		measure.RateRow("A stream of messages from a goroutine",
			lone.side("stream", stream), ucx.Bandwidth(o.Host, ucx.Send, echo.MessageSize, 0)),
		measure.LatencyRow("A round trip, `Inline`, `PollBusy`, pinned",
			busy.side("ucx", callbacks), ucx.Latency(o.Host, ucx.Verbs, echo.MessageSize)),
		measure.LatencyRow("A round trip of datagrams, `Inline`, `PollBusy`, pinned",
			busy.side("ud", datagrams), cDatagrams),
		sleepsRow("A request that waits on a channel", lone.side("sleeps", requests)),
		sleepsRow("A request with `Conn.Poll`", lone.side("sleeps-poll", polled)),
		sleepsRow("A request over rdmanet", lone.side("sleeps-rdmanet", overRdmanet)),
	}
}

// LargeRows compares large transfers, of which two are in flight. The baseline is TCP on the
// embedded provider, and UCX on a device.
func (o Options) LargeRows() []measure.Row {
	const inFlight = 2
	messages := o.load(1, inFlight, mib)
	// A READ or a WRITE blocks its caller, so each one in flight needs a caller of its own.
	transfers := o.load(inFlight, 1, mib)
	sendRow := func(baseline *measure.Side) measure.Row {
		return measure.BandwidthRow("`Send` of 1 MiB", messages.side("send-1m", sends), baseline)
	}
	readRow := func(baseline *measure.Side) measure.Row {
		return measure.BandwidthRow("READ of 1 MiB", transfers.side("read-1m", reads), baseline)
	}
	if o.Provider != verbs.Soft {
		return []measure.Row{
			sendRow(ucx.Bandwidth(o.Host, ucx.Send, mib, inFlight)),
			readRow(ucx.Bandwidth(o.Host, ucx.Get, mib, inFlight)),
		}
	}
	tcp := messages.baseline("tcp-1m", "TCP", blocksOverTCP)
	huge := o.load(1, inFlight, 16*mib)
	return []measure.Row{
		sendRow(tcp),
		readRow(tcp),
		measure.BandwidthRow("WRITE of 1 MiB", transfers.side("write-1m", writes), tcp),
		measure.BandwidthRow("Writes of 1 MiB over rdmanet", messages.side("rdmanet-1m", blocksOverRdmanet), tcp),
		measure.BandwidthRow("`Send` of 16 MiB",
			huge.side("send-16m", sends), huge.baseline("tcp-16m", "TCP", blocksOverTCP)),
	}
}

// DeviceCallRows compares package rpc with bare connections.
func (o Options) DeviceCallRows() []measure.Row {
	lone := o.lone()
	bare := lone.baseline("bare", "a request with `Conn.Poll`", polled)
	return []measure.Row{
		measure.LatencyRow("An rpc call, with `Handle`", lone.side("call", calls), bare),
		measure.LatencyRow("An rpc call, with `HandleInline`", lone.side("call-inline", inlineCalls), bare),
	}
}

// CallRows compares package rpc with bare requests over sockets, with gRPC and with a bare READ.
func (o Options) CallRows() []measure.Row {
	lone := o.lone()
	oneCPU := lone.placed(child.Placement{OneCPU: true})
	crowd := o.load(64, 1, echo.MessageSize)
	large := o.load(1, 1, mib)
	trusting := large
	trusting.TrustsKeys = true
	bareRead := large.baseline("read", "a bare READ", reads)
	huge := o.load(1, 1, 64*mib)
	medium := o.load(1, 1, 128<<10)
	socketRow := lone.againstSockets("")
	oneCPURow := oneCPU.againstSockets("-1cpu")
	return []measure.Row{
		socketRow("An rpc call, with `Handle`", lone.side("call", calls)),
		socketRow("An rpc call, with `HandleInline`", lone.side("call-inline", inlineCalls)),
		socketRow("An rpc call, with `PollEvents`", lone.polling(loop.PollEvents).side("call-events", calls)),
		oneCPURow("An rpc call, on one CPU", oneCPU.side("call-1cpu", calls)),
		measure.RateRow("rpc calls from 64 goroutines",
			crowd.side("rate", calls), crowd.baseline("grpc-rate", "grpc-go over TCP", grpcOverTCP)),
		measure.BandwidthRow("An rpc fetch of 1 MiB into the caller's region",
			large.side("fetch", fetches), bareRead),
		measure.BandwidthRow("The same with `ShareRegionKeys`", trusting.side("fetch-trusted", fetches), bareRead),
		measure.BandwidthRow("An rpc fetch of 64 MiB",
			huge.side("fetch-64m", fetches), huge.baseline("read-64m", "a bare READ", reads)),
		measure.NewRow("An rpc fetch of 128 KiB, while its client fetches 256 MiB",
			medium.side("fetch-beside", fetchesBesideLarge),
			medium.baseline("fetch-apart", "while a second client does", fetchesBesideLargeApart),
			measure.Median, measure.Tail),
	}
}

// LinkRows measures over emulated links, which are long or slow.
func (o Options) LinkRows() []measure.Row {
	const batch, batches = 16 * mib, 2
	long := link.Shape{Count: 1, RoundTrip: 10 * time.Millisecond}
	stream := o.load(1, batches, batch)
	stream.Links = long
	tcp := stream.baseline("tcp-long", "a TCP stream", blocksOverTCP)
	longRow := func(what, name string, s stack, block int) measure.Row {
		j := o.load(batches, 1, batch)
		j.Links = long
		j.Block = block
		return measure.BandwidthRow(what+", over a round trip of 10 ms", j.side(name, s), tcp)
	}
	oneRail := o.load(1, 1, batch)
	oneRail.Links = link.Shape{Count: 2, Rate: 125e6}
	twoRails := oneRail
	twoRails.Rails = 2
	return []measure.Row{
		longRow("READs of 2 MiB", "long-2m", largeBatches, 2*mib),
		longRow("READs of 16 KiB", "long-16k", largeBatches, 16<<10),
		longRow("rpc fetches of 16 MiB", "long-fetch", fetches, 0),
		measure.BandwidthRow("An rpc fetch of 16 MiB over two rails of 1 Gb/s",
			twoRails.side("rails", fetches), oneRail.baseline("one-rail", "over one", fetches)),
	}
}

// TCPRows compares the embedded provider on its TCP socket with plain TCP.
func (o Options) TCPRows() []measure.Row {
	lone := o.lone()
	loaded := o.load(64, 8, echo.MessageSize)
	messages := o.load(1, 2, mib)
	batch := o.load(1, 1, batchSize)
	adds := o.load(1, 64, wordSize)
	netConn := lone.baseline("net", "`net.Conn`", overTCP)
	tcp := messages.baseline("tcp-1m", "TCP", blocksOverTCP)
	buffersRow := func(what, name string, j job) measure.Row {
		return measure.BandwidthRow(what,
			j.side(name, piecesOverRdmanet), j.baseline("tcp-"+name, "TCP's `writev`", piecesOverTCP))
	}
	cpuRow := func(what string, ours, baseline *measure.Side) measure.Row {
		return measure.NewRow(what, ours, baseline, measure.CPU, measure.Rate)
	}
	return []measure.Row{
		measure.LatencyRow("A request over rdmanet", lone.side("request-rdmanet", overRdmanet), netConn),
		measure.LatencyRow("An rpc call", lone.side("call", calls), netConn),
		measure.LatencyRow("A round trip between callbacks",
			lone.side("rtt-pool", callbacks), lone.baseline("gnet-rtt", "gnet", gnetOverTCP)),
		measure.RateRow("Echoes, 64 × 8",
			loaded.side("rate-pool", callbacks), loaded.baseline("gnet-rate", "gnet", gnetOverTCP)),
		measure.BandwidthRow("READ of 1 MiB", o.load(2, 1, mib).side("read-1m", reads), tcp),
		measure.BandwidthRow("`Send` of 1 MiB", messages.side("send-1m", sends), tcp),
		measure.BandwidthRow("Writes of 1 MiB over rdmanet", messages.side("rdmanet-1m", blocksOverRdmanet), tcp),
		buffersRow("`net.Buffers` of 64 × 512 bytes over rdmanet, each awaiting a reply",
			"buffers", o.load(1, 1, pieces*pieceSize)),
		buffersRow("`net.Buffers` of 64 × 512 bytes over rdmanet, in a stream", "buffers-stream", messages),
		cpuRow("`ReadBatch` of 1,024 blocks of 64 bytes",
			batch.side("read-batch", batches), batch.baseline("tcp-batch", "one TCP request", batchesOverTCP)),
		cpuRow("Atomics, 64 in flight",
			adds.side("atomics", atomics), adds.baseline("tcp-adds", "pipelined TCP requests", atomicsOverTCP)),
		cpuRow("A connect and a close",
			lone.side("connect", connects), lone.baseline("tcp-connect", "TCP", connectsOverTCP)),
	}
}
