package ping

import (
	"context"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Config describes a run.
type Config struct {
	// Address is the server's host and port.
	Address string
	// Size is the size of a round trip's message, and Count is the most round trips to make.
	Size, Count int
	// BulkSize is the size of a message in the stream. Zero leaves the stream out.
	BulkSize int
	// Duration is the time for the round trips, and again for the stream.
	Duration time.Duration
	// Timeout is how long a step may go without an answer.
	Timeout time.Duration
}

// Report is the outcome of a run, and the output of "ping --json".
type Report struct {
	Target     string             `json:"target"`
	Provider   verbs.ProviderName `json:"provider,omitempty"`
	Device     string             `json:"device,omitempty"`
	Steps      []Step             `json:"steps"`
	Carrier    *Carrier           `json:"carrier,omitempty"`
	Latency    *Latency           `json:"latency,omitempty"`
	Throughput *Throughput        `json:"throughput,omitempty"`
	FailedStep string             `json:"failed_step,omitempty"`
	Error      string             `json:"error,omitempty"`
}

// Step is a step that succeeded, with the time that it took.
type Step struct {
	Name string        `json:"name"`
	Took time.Duration `json:"took_ns"`
}

// pinger is the state of one run.
type pinger struct {
	Config
	console console.Console
	report  Report

	// The steps fill these in, in this order.
	loop    *loop.Loop
	remotes []netip.AddrPort
	channel *cmevents.Channel
	id      *cmevents.ID
	device  *verbs.Device
	client  *Client
}

// Run pings a server, and prints each step to con as it ends. It stops at the first failure.
func Run(ctx context.Context, config Config, con console.Console) Report {
	p := &pinger{Config: config, console: con, report: Report{Target: config.Address, Steps: []Step{}}}
	con.Printf("ping %s\n", config.Address)
	p.step(ctx, "open provider", p.openProvider)
	if p.failed() {
		return p.report
	}
	// Do not wait for the loop to end. A run that worked has already disconnected, and one that
	// failed should say so at once, but kernel iWARP takes minutes to give up a dial.
	defer p.loop.BeginShutdown(context.Background())

	p.findRoute(ctx)
	p.step(ctx, "open device", p.openDevice)
	p.step(ctx, "connect", p.connect)
	p.step(ctx, "first message", p.firstMessage)
	if !p.failed() {
		p.findCarrier(ctx)
	}
	if !p.failed() {
		p.measureLatency(ctx)
	}
	if !p.failed() && p.BulkSize > 0 {
		p.measureThroughput(ctx)
	}
	p.step(ctx, "disconnect", p.disconnect)
	return p.report
}

// step runs, times and prints one step. It does nothing if an earlier step has failed.
func (p *pinger) step(ctx context.Context, name string, do func(context.Context) (detail string, err error)) {
	if p.failed() {
		return
	}
	stopWaiting := p.console.ShowWaiting(name)
	began := time.Now()
	detail, err := do(ctx)
	took := time.Since(began)
	stopWaiting()
	if err != nil {
		p.fail(name, err)
		return
	}
	p.report.Steps = append(p.report.Steps, Step{Name: name, Took: took})
	p.printRow(name, console.Duration(took), detail)
}

func (p *pinger) failed() bool { return p.report.FailedStep != "" }

func (p *pinger) fail(step string, err error) {
	p.report.FailedStep = step
	p.report.Error = err.Error()
	p.printRow(step, "FAILED", "")
}

func (p *pinger) printRow(name, figure, detail string) {
	// The figures are aligned at their right ends, and a long one takes room from the name.
	const width = 25
	if detail != "" {
		detail = "   " + detail
	}
	p.console.Printf("  %s %*s%s\n", name, width-len(name), figure, detail)
}

func (p *pinger) openProvider(context.Context) (string, error) {
	l, err := loop.New(loop.Config{Inline: true})
	if err != nil {
		return "", err
	}
	p.loop = l
	p.report.Provider = l.Provider().Name()
	return console.Provider(l.Provider()), nil
}

func (p *pinger) openDevice(context.Context) (string, error) {
	_, err := qpactor.MemoryOn(p.loop, p.device)
	return "", err
}

func (p *pinger) connect(ctx context.Context) (string, error) {
	client, err := Dial(ctx, p.loop, p.Address, p.Timeout)
	if err != nil {
		return "", err
	}
	p.client = client
	// The dial may have reached another of the name's addresses than findRoute did, and so be on
	// another device.
	p.report.Device = client.conn.Memory().Device().String()
	return fmt.Sprintf("from %s to %s", client.conn.LocalAddr(), client.conn.RemoteAddr()), nil
}

func (p *pinger) firstMessage(ctx context.Context) (string, error) {
	const size, count, noLimit = 1, 1, math.MaxInt64
	_, err := p.client.RoundTrips(ctx, size, count, noLimit, NoProgress)
	return "", err
}

// findCarrier comes before the measurements, so that each of them times one carrier alone.
func (p *pinger) findCarrier(ctx context.Context) {
	carrier, err := p.client.FindCarrier(ctx)
	if err != nil {
		p.fail("carrier", err)
		return
	}
	if carrier != nil {
		p.report.Carrier = carrier
		p.printRow("carrier", "", carrier.Description)
	}
}

func (p *pinger) measureLatency(ctx context.Context) {
	began := time.Now()
	before := p.client.conn.Stats().MessagesReceived
	progress := func(stats qpactor.ConnStats) {
		done := stats.MessagesReceived - before
		elapsed := time.Since(began)
		fraction := max(float64(elapsed)/float64(p.Duration), float64(done)/float64(p.Count))
		mean := elapsed / time.Duration(max(done, 1))
		p.console.ProgressBar("latency", fraction, fmt.Sprintf("%d round trips, mean %s", done, console.Duration(mean)))
	}
	latency, err := p.client.RoundTrips(ctx, p.Size, p.Count, p.Duration, progress)
	// An interrupted run keeps the figures that it has so far.
	if latency != nil {
		p.report.Latency = latency
		p.printLatency(latency)
	}
	if err != nil {
		p.fail("latency", err)
	}
}

func (p *pinger) printLatency(l *Latency) {
	detail := fmt.Sprintf("median of %d round trips of %s", l.Count, console.Bytes(uint64(l.Size)))
	p.printRow("latency", console.Duration(l.P50), detail)
	p.console.Printf("    min %s, p90 %s, p99 %s, p99.9 %s, max %s\n", console.Duration(l.Min),
		console.Duration(l.P90), console.Duration(l.P99), console.Duration(l.P999), console.Duration(l.Max))
}

func (p *pinger) measureThroughput(ctx context.Context) {
	began := time.Now()
	before := p.client.conn.Stats().BytesSent
	progress := func(stats qpactor.ConnStats) {
		done := stats.BytesSent - before
		elapsed := time.Since(began)
		detail := console.Bytes(done) + ", " + console.BitRate(float64(done)/elapsed.Seconds())
		p.console.ProgressBar("throughput", float64(elapsed)/float64(p.Duration), detail)
	}
	t, err := p.client.stream(ctx, p.BulkSize, p.Duration, progress)
	if err != nil {
		p.fail("throughput", err)
		return
	}
	p.report.Throughput = t
	detail := fmt.Sprintf("%s one way in %s, as messages of %s",
		console.Bytes(t.Bytes), console.Duration(t.Took), console.Bytes(uint64(t.Size)))
	p.printRow("throughput", console.BitRate(t.BytesPerSecond), detail)
}

func (p *pinger) disconnect(context.Context) (string, error) {
	return "", p.client.Close()
}
