package kernel

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// A session is a startRequest, any number of observeServer, and stopServer. Each gets a reply.
const (
	protocolVersion = 1
	observeServer   = "observe"
	stopServer      = "stop"

	maxRequestBytes = 64 << 10
	maxSession      = time.Hour
	// Each server gets a port of its own, so that none waits for the last one's connections to go.
	firstPort, ports = 7471, 1000
)

type startRequest struct {
	Version int
	Name    string
	Server  server
	Length  time.Duration
}

type reply struct {
	Port int
	// CPU is the server's use of one core, in percent.
	CPU float64
	Err string
}

// Agent starts the benchmark's servers for whoever connects to it, one at a time.
type Agent struct {
	// Host is the RDMA address that the servers listen on, and Echo the program from [Build].
	Host, Echo string
	// ProfileDir, if set, gets the CPU profiles of rdmaloop's servers.
	ProfileDir string
}

// Serve answers sessions until ctx ends, and closes listener.
func (a Agent) Serve(ctx context.Context, listener net.Listener) error {
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for count := 0; ; count++ {
		conn, err := listener.Accept()
		if err != nil {
			return cmp.Or(ctx.Err(), err)
		}
		a.answer(ctx, conn, firstPort+count%ports)
	}
}

func (a Agent) answer(ctx context.Context, conn net.Conn, port int) {
	ctx, cancel := context.WithTimeout(ctx, maxSession)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	replies := json.NewEncoder(conn)
	var last reply
	if err := a.converse(ctx, json.NewDecoder(io.LimitReader(conn, maxRequestBytes)), replies, port); err != nil {
		last.Err = err.Error()
	}
	_ = replies.Encode(last) // the client may have gone
}

func (a Agent) converse(ctx context.Context, requests *json.Decoder, replies *json.Encoder, port int) (err error) {
	var start startRequest
	if err := requests.Decode(&start); err != nil {
		return err
	}
	switch {
	case start.Version != protocolVersion:
		return errors.New("the two hosts run different versions of bench")
	case start.Server.Size < small || start.Server.Size > large:
		return fmt.Errorf("the message size must be from %d to %d", small, large)
	}
	window := measure.Window{Length: start.Length}
	if a.ProfileDir != "" {
		window.Profile = filepath.Join(a.ProfileDir, "b-"+filepath.Base(start.Name))
	}
	server, err := a.start(ctx, start.Server, port, window)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.stop()) }()

	for answer := (reply{Port: port}); ; {
		var request string
		if err := errors.Join(replies.Encode(answer), requests.Decode(&request)); err != nil || request != observeServer {
			return err
		}
		if answer.CPU, err = server.observe(ctx, window.Length); err != nil {
			return err
		}
	}
}

func (r running) observe(ctx context.Context, length time.Duration) (percent float64, err error) {
	if r.startProfile != nil {
		if err := r.startProfile(); err != nil {
			return 0, err
		}
	}
	began := time.Now()
	before, beforeErr := cpuTimeOf(r.pid)
	select {
	case <-time.After(length):
	case <-ctx.Done():
	}
	after, afterErr := cpuTimeOf(r.pid)
	return 100 * float64(after-before) / float64(time.Since(began)), errors.Join(beforeErr, afterErr, ctx.Err())
}

// cpuTimeOf reads the clock that clock_getcpuclockid(3) names. /proc counts only in hundredths of a second.
func cpuTimeOf(pid int) (time.Duration, error) {
	const schedulerClock = 2
	var t unix.Timespec
	err := unix.ClockGettime(^int32(pid)<<3|schedulerClock, &t)
	return time.Duration(t.Nano()), err
}
