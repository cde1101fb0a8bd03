package bulk

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// ucxRuns gives each server a port of its own.
var ucxRuns atomic.Int32

// tagBandwidth runs ucx_perftest at both ends. It busy-polls, so it gets only the CPU that an emulated device leaves.
func tagBandwidth(ctx context.Context, host string, size, count int) (measure.Sample, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	port := 13400 + int(ucxRuns.Add(1))
	perftest := func(args string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, "chrt", strings.Fields(fmt.Sprintf("-i 0 ucx_perftest -p %d %s", port, args))...)
		// Without the last variable its tag tests hang on Soft-RoCE.
		cmd.Env = append(os.Environ(), "UCX_TLS=rc_verbs,ud_verbs", "UCX_UD_VERBS_ETH_DGID_CHECK=n")
		return cmd
	}
	server := perftest("")
	if err := errors.Join(os.MkdirAll("/dev/shm", 0o777), server.Start()); err != nil {
		return nil, err
	}
	exited := make(chan error, 1)
	go func() { exited <- server.Wait() }()
	for !listening(port) {
		select {
		case err := <-exited:
			return nil, fmt.Errorf("ucx_perftest did not listen (apt install ucx-utils): %w", err)
		case <-time.After(50 * time.Millisecond):
		}
	}
	out, err := perftest(fmt.Sprintf("%s -f -t tag_bw -s %d -n %d -w %d -O %d", host, size, count, inFlight, inFlight)).CombinedOutput()
	// The last line ends with the overall bandwidth, in MiB/s, and two message rates.
	fields := strings.Fields(string(out))
	if err != nil || len(fields) < 3 {
		return nil, fmt.Errorf("ucx_perftest: %w: %q", err, out)
	}
	bandwidth, err := strconv.ParseFloat(fields[len(fields)-3], 64)
	return measure.Sample{rate: bandwidth * mib / 1e6}, err
}

func listening(port int) bool {
	sockets, _ := os.ReadFile("/proc/net/tcp")
	return strings.Contains(string(sockets), fmt.Sprintf(":%04X 00000000:0000 0A", port))
}
