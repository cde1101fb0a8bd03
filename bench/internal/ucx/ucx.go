// Package ucx runs UCX's own benchmark, ucx_perftest, as a baseline.
package ucx

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Test is one of ucx_perftest's.
type Test string

// Send is a stream of messages, and Get one of READs.
const (
	Send Test = "tag_bw"
	Get  Test = "ucp_get"
)

// Bandwidth is a stream on the device that has the address host. With an inFlight of 0, UCX chooses.
func Bandwidth(host string, test Test, size, inFlight int) *measure.Side {
	p := perftest{host, child.Placement{Spins: true}, fmt.Sprintf("-t %s -s %d -O %d", test, size, inFlight)}
	turn := func(ctx context.Context, w measure.Window) (measure.Sample, error) {
		seen, err := p.run(ctx, "", w.Length)
		rate := 1e6 / seen.mean
		return measure.Sample{measure.Rate: rate, measure.Bandwidth: rate * float64(size) / 1e6, measure.CPU: seen.cpu}, err
	}
	return &measure.Side{Name: "ucx-" + string(test), Label: fmt.Sprintf("UCX's `%s`", test), Turn: turn}
}

// Latency is a pinned round trip. ucx_perftest gives half of one, and one percentile for each run.
func Latency(host string, size int) *measure.Side {
	p := perftest{host, child.Placement{Pinned: true, Spins: true}, fmt.Sprintf("-t tag_lat -s %d", size)}
	turn := func(ctx context.Context, w measure.Window) (measure.Sample, error) {
		median, err := p.run(ctx, "-R 50", w.Length)
		if err != nil {
			return nil, err
		}
		tail, err := p.run(ctx, "-R 99.9", 0)
		return measure.Sample{measure.Median: 2 * median.percentile, measure.Tail: 2 * tail.percentile, measure.CPU: median.cpu}, err
	}
	return &measure.Side{Name: "ucx-tag_lat", Label: "UCX's `tag_lat`", Turn: turn}
}

type perftest struct {
	host string
	child.Placement
	flags string
}

// figures are in microseconds for each iteration. cpu is that of both processes.
type figures struct{ percentile, mean, cpu float64 }

// port is the latest of the tool's TCP handshake. Each run takes the next, since the last one lingers.
var port = 13337

// run lets the test go on without end, and reads the report that it prints each second.
func (p perftest) run(ctx context.Context, moreFlags string, length time.Duration) (figures, error) {
	device, err := deviceOf(p.host)
	if err != nil {
		return figures{}, err
	}
	if _, err := exec.LookPath("ucx_perftest"); err != nil {
		return figures{}, fmt.Errorf("%w (apt install ucx-utils)", err)
	}
	// UCX keeps files there, and a bare guest lacks it.
	if err := errors.Join(os.MkdirAll("/dev/shm", 0o777), p.PlaceDevice()); err != nil {
		return figures{}, err
	}
	port++
	command := func(under []string, flags string) *exec.Cmd {
		words := slices.Concat(under, strings.Fields(fmt.Sprintf("ucx_perftest -p %d %s", port, flags)))
		cmd := exec.CommandContext(ctx, words[0], words[1:]...)
		// Without the last, UCX's tag tests hang on Soft-RoCE.
		cmd.Env = append(os.Environ(), "UCX_TLS=rc_verbs,ud_verbs", "UCX_NET_DEVICES="+device+":1", "UCX_UD_VERBS_ETH_DGID_CHECK=n")
		return cmd
	}
	server := command(p.Server(), "")
	if err := server.Start(); err != nil {
		return figures{}, err
	}
	defer stop(server)
	if err := awaitTCPListener(ctx, port); err != nil {
		return figures{}, err
	}
	client := command(p.Client(), fmt.Sprintf("%s %s %s -w 4 -n 2000000000", p.host, p.flags, moreFlags))
	output, err := client.StdoutPipe()
	if err != nil {
		return figures{}, err
	}
	client.Stderr = client.Stdout
	if err := client.Start(); err != nil {
		return figures{}, err
	}
	defer stop(client)
	return follow(bufio.NewScanner(output), length, func() (time.Duration, error) {
		serving, serverErr := measure.CPUTimeOf(server.Process.Pid)
		calling, clientErr := measure.CPUTimeOf(client.Process.Pid)
		return serving + calling, errors.Join(serverErr, clientErr)
	})
}

func stop(cmd *exec.Cmd) { _, _ = cmd.Process.Kill(), cmd.Wait() }

// A report starts with the iterations so far, the percentile of the latest 2,048, and the mean since the last report.
var report = regexp.MustCompile(`^(?:\[thread 0\])?\s*(\d+)\s+([\d.]+)\s+([\d.]+)\s`)

// follow takes the first report as the warm-up, and sums up those of the next length. With a length of 0 it gives the first's percentile.
func follow(lines *bufio.Scanner, length time.Duration, cpuTime func() (time.Duration, error)) (figures, error) {
	var (
		chatter           bytes.Buffer
		reports           int
		first, last, busy float64
		firstCPU          time.Duration
	)
	for lines.Scan() {
		match := report.FindStringSubmatch(lines.Text())
		if match == nil {
			fmt.Fprintln(&chatter, lines.Text())
			continue
		}
		cpu, err := cpuTime()
		if err != nil {
			return figures{}, err
		}
		iterations, percentile, mean := number(match[1]), number(match[2]), number(match[3])
		if reports == 0 {
			first, firstCPU = iterations, cpu
		} else {
			busy += mean * (iterations - last)
		}
		last = iterations
		if time.Duration(reports)*time.Second >= length {
			return figures{percentile, busy / (last - first), 1e6 * (cpu - firstCPU).Seconds() / (last - first)}, nil
		}
		reports++
	}
	return figures{}, errors.Join(fmt.Errorf("ucx_perftest ended early: %.2000q", chatter.Bytes()), lines.Err())
}

func number(digits string) float64 {
	value, _ := strconv.ParseFloat(digits, 64) // The pattern has checked them.
	return value
}

func deviceOf(host string) (string, error) {
	address, err := netip.ParseAddr(host)
	if err != nil {
		return "", err
	}
	stack, err := verbs.Open(verbs.RDMACore)
	if err != nil {
		return "", err
	}
	devices, err := stack.Devices()
	for _, device := range devices {
		if port, err := device.Port(1); err == nil && slices.Contains(port.Addrs, address) {
			return device.Info().Name, nil
		}
	}
	return "", errors.Join(fmt.Errorf("no RDMA device has the address %s", host), err)
}

// awaitTCPListener asks the kernel, because the tool's server would take a probe for its one client.
func awaitTCPListener(ctx context.Context, port int) error {
	listening := regexp.MustCompile(fmt.Sprintf(`:%04X \S+ 0A `, port))
	for ctx.Err() == nil {
		for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
			if sockets, _ := os.ReadFile(table); listening.Match(sockets) {
				return nil
			}
		}
		time.Sleep(50 * time.Millisecond)
	}
	return fmt.Errorf("wait for a listener on port %d: %w", port, context.Cause(ctx))
}
