package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// pingReport is the output of "ping --json".
type pingReport struct {
	Target     string             `json:"target"`
	Provider   verbs.ProviderName `json:"provider,omitempty"`
	Device     string             `json:"device,omitempty"`
	Steps      []stepTime         `json:"steps"`
	Latency    *latency           `json:"latency,omitempty"`
	Throughput *throughput        `json:"throughput,omitempty"`
	FailedStep string             `json:"failed_step,omitempty"`
	Error      string             `json:"error,omitempty"`
}

type stepTime struct {
	Name string        `json:"name"`
	Took time.Duration `json:"took_ns"`
}

type latency struct {
	Size  int           `json:"size"`
	Count int           `json:"count"`
	Min   time.Duration `json:"min_ns"`
	P50   time.Duration `json:"p50_ns"`
	P90   time.Duration `json:"p90_ns"`
	P99   time.Duration `json:"p99_ns"`
	P999  time.Duration `json:"p999_ns"`
	Max   time.Duration `json:"max_ns"`
}

type throughput struct {
	Size           int           `json:"size"`
	Bytes          uint64        `json:"bytes"`
	Took           time.Duration `json:"took_ns"`
	BytesPerSecond float64       `json:"bytes_per_second"`
}

// summarize sorts times, of which there is at least one, and takes percentiles by nearest rank.
func summarize(size int, times []time.Duration) *latency {
	slices.Sort(times)
	at := func(perMille int) time.Duration { return times[(len(times)*perMille+999)/1000-1] }
	return &latency{size, len(times), times[0], at(500), at(900), at(990), at(999), at(1000)}
}

// pinger is one run of ping. Once a step has failed, the later ones do nothing.
type pinger struct {
	pingOptions
	con    console
	report pingReport
}

func (p *pinger) printf(format string, args ...any) {
	p.con.endProgress()
	if !p.json {
		fmt.Fprintf(p.con.out, format, args...)
	}
}

func (p *pinger) fail(step string, err error) {
	p.report.FailedStep, p.report.Error = step, err.Error()
	p.printf("  %-16s %9s\n", step, "FAILED")
}

func (p *pinger) step(name string, do func() (detail string, err error)) (ok bool) {
	if p.report.FailedStep != "" {
		return false
	}
	stopTicking := p.tickWhileWaiting(name)
	began := time.Now()
	detail, err := do()
	took := time.Since(began)
	stopTicking()
	if err != nil {
		p.fail(name, err)
		return false
	}
	p.report.Steps = append(p.report.Steps, stepTime{name, took})
	if detail != "" {
		detail = "   " + detail
	}
	p.printf("  %-16s %9s%s\n", name, short(took), detail)
	return true
}

func (p *pinger) tickWhileWaiting(name string) (stop func()) {
	done, began := make(chan struct{}), time.Now()
	var ticking sync.WaitGroup
	ticking.Go(func() {
		for tick := time.Tick(redrawEvery); ; {
			select {
			case <-done:
				return
			case <-tick:
				p.con.progress(name, -1, fmt.Sprintf("waiting, %.1f s", time.Since(began).Seconds()))
			}
		}
	})
	return func() {
		close(done)
		ticking.Wait()
	}
}

func (p *pinger) run(ctx context.Context) {
	p.report = pingReport{Target: p.address, Steps: []stepTime{}}
	p.printf("ping %s\n", p.address)
	var l *loop.Loop
	if !p.step("open provider", func() (_ string, err error) {
		if l, err = loop.New(loop.Config{Inline: true}); err != nil {
			return "", err
		}
		p.report.Provider = l.Provider().Name()
		return fmt.Sprintf("%s, because %s", l.Provider().Name(), l.Provider().Reason()), nil
	}) {
		return
	}
	// A ping that worked has disconnected, and one that failed should say so now: kernel iWARP takes minutes to give up a dial.
	defer l.BeginShutdown(context.Background())

	device := p.findRoute(ctx, l.Provider())
	p.step("open device", func() (string, error) {
		_, err := qpactor.MemoryOn(l, device)
		return "", err
	})
	var s *session
	if !p.step("connect", func() (_ string, err error) {
		if s, err = connect(ctx, l, p.address, p.timeout); err != nil {
			return "", err
		}
		// A later address of the name may have answered, on another device.
		p.report.Device = s.conn.Memory().Device().String()
		return fmt.Sprintf("from %s to %s", s.conn.LocalAddr(), s.conn.RemoteAddr()), nil
	}) {
		return
	}
	if p.step("first message", func() (string, error) {
		_, err := s.roundTrips(ctx, 1, 1, math.MaxInt64, noTick)
		return "", err
	}) && p.measureLatency(ctx, s) && p.bulkSize > 0 {
		p.measureThroughput(ctx, s)
	}
	p.step("disconnect", func() (string, error) { return "", s.close() })
}

// findRoute takes the steps before the handshake on an id of its own, since a dial does not time them.
func (p *pinger) findRoute(ctx context.Context, provider *verbs.Provider) (device *verbs.Device) {
	var remotes []netip.AddrPort
	if !p.step("look up", func() (_ string, err error) {
		ctx, cancel := withTimeout(ctx, p.timeout)
		defer cancel()
		remotes, err = cmevents.ResolveAll(ctx, cmevents.AnyFamily, p.address)
		var hosts []string
		for _, remote := range remotes {
			hosts = append(hosts, remote.Addr().String())
		}
		return strings.Join(hosts, ", "), err
	}) {
		return nil
	}
	channel, err := cmevents.NewChannel(provider)
	if err != nil {
		p.fail("resolve address", err)
		return nil
	}
	defer channel.Close()

	await := func(started error) error {
		if started != nil {
			return started
		}
		// The kernel's own timeout says more than ours, so let it come first.
		ctx, cancel := withTimeout(ctx, p.timeout+time.Second)
		defer cancel()
		event, err := channel.Wait(ctx)
		if err != nil {
			return err
		}
		return event.Err
	}
	var id *cmevents.ID
	if !p.step("resolve address", func() (_ string, failures error) {
		for _, remote := range remotes {
			if id, err = channel.NewID(cmevents.SpaceTCP); err != nil {
				return "", err
			}
			if err = await(id.ResolveAddr(netip.AddrPort{}, remote, p.timeout)); err == nil {
				device = id.Device()
				p.report.Device = device.String()
				return fmt.Sprintf("%s, port %d", device, id.Port()), nil
			}
			failures = errors.Join(failures, err, id.Close())
		}
		return "", failures
	}) {
		return nil
	}
	defer id.Close()
	p.step("resolve route", func() (string, error) { return "", await(id.ResolveRoute(p.timeout)) })
	return device
}

func (p *pinger) measureLatency(ctx context.Context, s *session) (ok bool) {
	began, before := time.Now(), s.conn.Stats().MessagesReceived
	times, err := s.roundTrips(ctx, p.size, p.count, p.duration, func(stats qpactor.ConnStats) {
		done, elapsed := stats.MessagesReceived-before, time.Since(began)
		p.con.progress("latency", max(float64(elapsed)/float64(p.duration), float64(done)/float64(p.count)),
			fmt.Sprintf("%d round trips, mean %s", done, short(elapsed/time.Duration(max(done, 1)))))
	})
	if len(times) > 0 {
		r := summarize(p.size, times)
		p.report.Latency = r
		p.printf("  %-16s %9s   median of %d round trips of %s\n", "latency", short(r.P50), r.Count, bytesIn(uint64(r.Size)))
		p.printf("    min %s, p90 %s, p99 %s, p99.9 %s, max %s\n", short(r.Min), short(r.P90), short(r.P99), short(r.P999), short(r.Max))
	}
	if err != nil {
		p.fail("latency", err)
	}
	return err == nil
}

func (p *pinger) measureThroughput(ctx context.Context, s *session) {
	began, before := time.Now(), s.conn.Stats().BytesSent
	sent, took, err := s.stream(ctx, p.bulkSize, p.duration, func(stats qpactor.ConnStats) {
		done, elapsed := stats.BytesSent-before, time.Since(began)
		p.con.progress("throughput", float64(elapsed)/float64(p.duration), bytesIn(done)+", "+bitRate(float64(done)/elapsed.Seconds()))
	})
	if err != nil {
		p.fail("throughput", err)
		return
	}
	r := &throughput{p.bulkSize, sent, took, float64(sent) / took.Seconds()}
	p.report.Throughput = r
	p.printf("  %-13s %12s   %s one way in %s, as messages of %s\n", "throughput",
		bitRate(r.BytesPerSecond), bytesIn(sent), short(took), bytesIn(uint64(r.Size)))
}
