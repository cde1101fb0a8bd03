// Package ucx runs UCX's own benchmark, ucx_perftest, as a baseline.
package ucx

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const program = "ucx_perftest"

// Test names one of ucx_perftest's tests.
type Test string

// Send is a stream of messages, and Get one of READs.
const (
	Send Test = "tag_bw"
	Get  Test = "ucp_get"
)

// Transport names the transports that UCX may use.
type Transport string

// Verbs is the RDMA device that has the host's address, and SharedMemory needs no device.
const (
	Verbs        Transport = "rc_verbs,ud_verbs"
	SharedMemory Transport = "sm"
)

// Bandwidth returns a side that streams on the device whose address is host. If inFlight is 0, UCX
// chooses how many messages to keep in flight.
func Bandwidth(host string, test Test, size, inFlight int) *measure.Side {
	p := perftest{host: host, transport: Verbs, Placement: child.Placement{Spins: true}}
	turn := func(ctx context.Context, w measure.Window) (measure.Sample, error) {
		seen, err := p.run(ctx, w.Length, "-t", test, "-s", size, "-O", inFlight)
		if err != nil {
			return nil, err
		}
		sample := measure.Sample{measure.CPU: seen.cpu}
		sample.SetRate(measure.Micros(1)/seen.mean, size)
		return sample, nil
	}
	return &measure.Side{Name: "ucx-" + string(test), Label: fmt.Sprintf("UCX's `%s`", test), Turn: turn}
}

// Latency returns a side that times a round trip, which is pinned in the guest. ucx_perftest
// reports half of a round trip, and only one percentile in each run.
func Latency(host string, transport Transport, size int) *measure.Side {
	p := perftest{host: host, transport: transport, Placement: child.Placement{Pinned: true, Spins: true}}
	turn := func(ctx context.Context, w measure.Window) (measure.Sample, error) {
		median, err := p.run(ctx, w.Length, "-t", "tag_lat", "-s", size, "-R", "50")
		if err != nil {
			return nil, err
		}
		tail, err := p.run(ctx, 0, "-t", "tag_lat", "-s", size, "-R", "99.9")
		if err != nil {
			return nil, err
		}
		return measure.Sample{
			measure.Median: 2 * median.percentile,
			measure.Tail:   2 * tail.percentile,
			measure.CPU:    median.cpu,
		}, nil
	}
	return &measure.Side{Name: "ucx-tag_lat", Label: "UCX's `tag_lat`", Turn: turn}
}

// perftest says where ucx_perftest's server and client run.
type perftest struct {
	host      string
	transport Transport
	child.Placement
}

// lastPort is the TCP port of the latest run's handshake. Each run takes the next port, because the
// last one stays in use for a while.
var lastPort = 13337

// run starts a test that would not end by itself, and follows it for the given length.
func (p perftest) run(ctx context.Context, length time.Duration, flags ...any) (figures, error) {
	env, err := p.prepare()
	if err != nil {
		return figures{}, err
	}
	lastPort++
	server := child.Command(ctx, p.Server(), program, "-p", lastPort)
	server.Env = env
	if err := server.Start(); err != nil {
		return figures{}, err
	}
	defer stop(server)
	if err := awaitTCPListener(ctx, lastPort); err != nil {
		return figures{}, err
	}

	const warmUpIterations, iterations = 4, 2_000_000_000
	args := []any{program, "-p", lastPort, p.host, "-w", warmUpIterations, "-n", iterations}
	client := child.Command(ctx, p.Client(), append(args, flags...)...)
	client.Env = env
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

// prepare readies the host for a run, and returns the environment for both ends.
func (p perftest) prepare() (env []string, err error) {
	if _, err := exec.LookPath(program); err != nil {
		return nil, fmt.Errorf("%w (apt install ucx-utils)", err)
	}
	// UCX keeps files in /dev/shm, which a bare guest lacks.
	if err := os.MkdirAll("/dev/shm", 0o777); err != nil {
		return nil, err
	}
	if err := p.PlaceDevice(); err != nil {
		return nil, err
	}
	env = append(os.Environ(), "UCX_TLS="+string(p.transport))
	if p.transport == SharedMemory {
		return env, nil
	}
	device, err := deviceOf(p.host)
	if err != nil {
		return nil, err
	}
	return append(env,
		"UCX_NET_DEVICES="+device+":1",
		// With this check on, UCX's tag tests hang on Soft-RoCE.
		"UCX_UD_VERBS_ETH_DGID_CHECK=n",
	), nil
}

func stop(cmd *exec.Cmd) {
	_ = cmd.Process.Kill()
	_ = cmd.Wait()
}

// deviceOf returns the name of the RDMA device that has the address.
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

// awaitTCPListener asks the kernel, because the tool's server would take a probe for its one
// client.
func awaitTCPListener(ctx context.Context, port int) error {
	// In these tables a port is hexadecimal, and the state 0A is LISTEN.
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
