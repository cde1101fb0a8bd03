package loopback

import (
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

	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/verbs"
)

var idleClass = []string{"chrt", "-i", "0"}

// rival is another library's own latency test. Both poll without pause, and report half a round trip.
type rival struct {
	name string
	// command returns the words of either end. The server's address is added to the client's.
	command func(port int, client bool) string
	env     func(device string) []string
	// latency captures the mean, in microseconds.
	latency *regexp.Regexp
}

const rivalRoundTrips = 1000

func ucx(host string) *measure.Side {
	return rival{
		name: "ucx",
		command: func(port int, _ bool) string {
			return fmt.Sprintf("ucx_perftest -p %d -f -t tag_lat -s %d -n %d -w 200", port, echo.MessageSize, rivalRoundTrips)
		},
		env: func(device string) []string {
			// Without the last, UCX's tag tests hang on Soft-RoCE.
			return []string{"UCX_TLS=rc_verbs,ud_verbs", "UCX_NET_DEVICES=" + device + ":1", "UCX_UD_VERBS_ETH_DGID_CHECK=n"}
		},
		latency: regexp.MustCompile(fmt.Sprintf(`(?m)^(?:Final:)?\s*%d\s+\S+\s+\S+\s+(\S+)`, rivalRoundTrips)),
	}.side(host)
}

func libfabric(host string) *measure.Side {
	return rival{
		name: "libfabric",
		command: func(port int, client bool) string {
			portFlag := "-B"
			if client {
				portFlag = "-P"
			}
			return fmt.Sprintf("fi_pingpong -p verbs -e msg -S %d -I %d %s %d", echo.MessageSize, rivalRoundTrips, portFlag, port)
		},
		env:     func(string) []string { return nil },
		latency: regexp.MustCompile(fmt.Sprintf(`(?m)^%d\s+(?:\S+\s+){5}(\S+)`, echo.MessageSize)),
	}.side(host)
}

// rivalPort is the latest port of a rival's TCP handshake. Each turn takes the next, since the last one lingers.
var rivalPort = 13337

func (r rival) side(host string) *measure.Side {
	return &measure.Side{Name: r.name, Turn: func(ctx context.Context, _ measure.Window) (measure.Sample, error) {
		device, err := deviceOf(host)
		if err != nil {
			return nil, err
		}
		// UCX keeps files there, and a bare guest lacks it.
		_ = os.MkdirAll("/dev/shm", 0o777)
		rivalPort++
		run := func(client bool, more ...string) *exec.Cmd {
			words := slices.Concat(idleClass, strings.Fields(r.command(rivalPort, client)), more)
			cmd := exec.CommandContext(ctx, words[0], words[1:]...)
			cmd.Env = append(os.Environ(), r.env(device)...)
			return cmd
		}
		server := run(false)
		if _, err := exec.LookPath(server.Args[len(idleClass)]); err != nil {
			return nil, fmt.Errorf("%w (apt install ucx-utils libfabric-bin)", err)
		}
		if err := server.Start(); err != nil {
			return nil, err
		}
		defer func() { _, _ = server.Process.Kill(), server.Wait() }()
		if err := awaitTCPListener(ctx, rivalPort); err != nil {
			return nil, err
		}
		output, err := run(true, host).CombinedOutput()
		match := r.latency.FindSubmatch(output)
		if err != nil || match == nil {
			return nil, errors.Join(fmt.Errorf("%s gave no figure: %q", r.name, output[max(0, len(output)-500):]), err)
		}
		half, err := strconv.ParseFloat(string(match[1]), 64)
		return measure.Sample{roundTrip: 2 * half}, err
	}}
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

// awaitTCPListener asks the kernel, because a rival's server would take a probe for its one client.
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
