package kernel

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os/exec"
	"regexp"
	"strconv"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// session is one server, which the agent runs until the session ends.
type session struct {
	conn    net.Conn
	replies *json.Decoder
	port    int
}

func (s *session) ask(request any) (answer reply, err error) {
	if err := errors.Join(json.NewEncoder(s.conn).Encode(request), s.replies.Decode(&answer)); err != nil {
		return answer, fmt.Errorf("talk to the agent: %w", err)
	}
	if answer.Err != "" {
		return answer, fmt.Errorf("the agent reports %q", answer.Err)
	}
	return answer, nil
}

type client func(context.Context, *session, measure.Window) (measure.Sample, error)

func (o *Options) side(name string, srv server, drive client) *measure.Side {
	return &measure.Side{Name: name, Turn: func(ctx context.Context, w measure.Window) (measure.Sample, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", o.Agent)
		if err != nil {
			return nil, fmt.Errorf("reach the agent; is bench -agent running on the server? %w", err)
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		s := &session{conn: conn, replies: json.NewDecoder(conn)}
		started, err := s.ask(startRequest{protocolVersion, name, srv, w.Length})
		if err != nil {
			return nil, err
		}
		s.port = started.Port
		sample, err := drive(ctx, s, w)
		_, stopErr := s.ask(stopServer)
		return sample, errors.Join(err, stopErr)
	}}
}

// load is what the C client does. With nothing in flight it only holds its connections.
type load struct{ size, conns, inFlight int }

func (o *Options) echoing(name string, srv server, l load) *measure.Side {
	srv.Size = l.size
	return o.side(name, srv, func(ctx context.Context, s *session, w measure.Window) (measure.Sample, error) {
		cmd := command(ctx, o.Echo, "client", o.Host, s.port, l.size, l.conns, l.inFlight, w.WarmUp().Seconds(), w.Length.Seconds())
		var complaint bytes.Buffer
		cmd.Stderr = &complaint
		stdin, inErr := cmd.StdinPipe()
		stdout, outErr := cmd.StdoutPipe()
		if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
			return nil, err
		}
		sample, err := l.follow(bufio.NewReader(stdout), s, w)
		_ = stdin.Close()
		if err := cmd.Wait(); err != nil {
			return nil, fmt.Errorf("the C client: %w: %q", err, complaint.Bytes())
		}
		return sample, err
	})
}

func (l load) follow(client io.Reader, s *session, w measure.Window) (measure.Sample, error) {
	if _, err := fmt.Fscanf(client, "ready\n"); err != nil {
		return nil, err
	}
	if l.inFlight == 0 {
		time.Sleep(w.Length) // the server's last accepts are not idling
	}
	observed, err := s.ask(observeServer)
	sample := measure.Sample{serverCPU: observed.CPU}
	if err != nil || l.inFlight == 0 {
		return sample, err
	}
	var echoes, seconds, tail float64
	if _, err := fmt.Fscan(client, &echoes, &seconds, &tail); err != nil {
		return nil, err
	}
	switch rate := echoes / seconds; {
	case l.size == large:
		sample[byteRate] = rate * large / 1e6
	case l.conns == 1:
		sample[roundTrips], sample[roundTripTail] = rate, tail*1e6
	default:
		sample[messageRate] = rate
	}
	return sample, nil
}

var (
	cmtimeConnect = regexp.MustCompile(`(?m)^connect\s*:\s*([\d.]+)`)
	cmtimeFailure = regexp.MustCompile(`(?i)error|fail|rejected|unreachable`)
)

func (o *Options) accepting(name string, srv server) *measure.Side {
	srv.Size = small
	return o.side(name, srv, func(ctx context.Context, s *session, _ measure.Window) (measure.Sample, error) {
		cmd := command(ctx, string(cmtime), "-s", o.Host, "-p", s.port, "-c", o.ManyConns)
		// cmtime times connections that failed too, and exits with 0.
		milliseconds, output, err := figureFrom(cmd, cmtimeConnect)
		if err == nil && cmtimeFailure.Match(output) {
			err = fmt.Errorf("cmtime lost connections: %.500q", output)
		}
		return measure.Sample{acceptRate: float64(o.ManyConns) / milliseconds * 1e3}, err
	})
}

// perftest's own rates are 0 when it cannot calibrate the CPU's clock, as on a busy guest. Its count holds.
var perftestIterations = regexp.MustCompile(`#iterations.*\n\s*\d+\s+(\d+)`)

func (o *Options) perftest(tool program, size int) *measure.Side {
	srv := server{Program: tool, Size: size}
	return o.side(fmt.Sprintf("%s-%d", tool, size), srv, func(ctx context.Context, s *session, w measure.Window) (measure.Sample, error) {
		cmd := command(ctx, string(tool), append(perftestArgs(s.port, size, w.Length), o.Host)...)
		iterations, _, err := figureFrom(cmd, perftestIterations)
		_, counted := perftestSeconds(w.Length)
		rate := iterations / float64(counted)
		if tool == sendLatency {
			return measure.Sample{roundTrips: rate}, err
		}
		return measure.Sample{messageRate: rate, byteRate: rate * float64(size) / 1e6}, err
	})
}

// perftest runs for whole seconds, and does not count the first and last quarter, rounded down.
func perftestSeconds(length time.Duration) (run, counted int) {
	run = max(1, int(length.Seconds()))
	return run, run - 2*(run/4)
}

func perftestArgs(port, size int, length time.Duration) []any {
	seconds, _ := perftestSeconds(length)
	return []any{"-R", "-F", "-p", port, "-s", size, "-D", seconds}
}

// figureFrom runs a tool and returns the positive number that pattern captures in its output.
func figureFrom(cmd *exec.Cmd, pattern *regexp.Regexp) (figure float64, output []byte, err error) {
	output, err = cmd.CombinedOutput()
	if match := pattern.FindSubmatch(output); err == nil && match != nil {
		figure, err = strconv.ParseFloat(string(match[1]), 64)
	}
	if err != nil || figure <= 0 {
		return 0, nil, errors.Join(fmt.Errorf("%s gave no figure: %q", cmd, output[max(0, len(output)-500):]), err)
	}
	return figure, output, nil
}

func command(ctx context.Context, name string, args ...any) *exec.Cmd {
	words := make([]string, len(args))
	for i, arg := range args {
		words[i] = fmt.Sprint(arg)
	}
	return exec.CommandContext(ctx, name, words...)
}
