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
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// session is one server, which the agent runs until the session ends.
type session struct {
	conn    net.Conn
	replies *json.Decoder
	port    int
}

func (s *session) ask(request any) (answer reply, err error) {
	if err := json.NewEncoder(s.conn).Encode(request); err != nil {
		return answer, fmt.Errorf("write to the agent: %w", err)
	}
	if err := s.replies.Decode(&answer); err != nil {
		return answer, fmt.Errorf("read from the agent: %w", err)
	}
	if answer.Err != "" {
		return answer, fmt.Errorf("the agent reports %q", answer.Err)
	}
	return answer, nil
}

var labels = map[program]string{cEcho: "C", cDatagrams: "C", cmtime: "its own server"}

// client puts a load on the session's server, and measures it.
type client func(context.Context, *session, measure.Window) (measure.Sample, error)

func (o *Options) side(name string, srv server, drive client) *measure.Side {
	turn := func(ctx context.Context, w measure.Window) (measure.Sample, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", o.Agent)
		if err != nil {
			return nil, fmt.Errorf("reach the agent; is bench -agent running on the server? %w", err)
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		s := &session{conn: conn, replies: json.NewDecoder(conn)}
		started, err := s.ask(startRequest{Version: protocolVersion, Name: name, Server: srv})
		if err != nil {
			return nil, err
		}
		s.port = started.Port
		sample, err := drive(ctx, s, w)
		_, stopErr := s.ask(stopServer)
		return sample, errors.Join(err, stopErr)
	}
	return &measure.Side{Name: name, Label: labels[srv.Program], Turn: turn}
}

// load is what the C client does.
type load struct {
	size, conns, inFlight int
	child.Placement
}

// echoing returns a side on which the C client drives the server.
func (o *Options) echoing(name string, srv server, l load) *measure.Side {
	srv.Size = l.size
	srv.Placement = l.Placement
	return o.side(name, srv, func(ctx context.Context, s *session, w measure.Window) (measure.Sample, error) {
		cmd := child.Command(ctx, l.Client(), o.Echo, "client", srv.transport(), o.Host, s.port,
			l.size, l.conns, l.inFlight, w.WarmUp().Seconds(), w.Length.Seconds())
		var complaint bytes.Buffer
		cmd.Stderr = &complaint
		stdout, err := cmd.StdoutPipe()
		if err != nil {
			return nil, err
		}
		if err := cmd.Start(); err != nil {
			return nil, err
		}
		sample, err := l.follow(bufio.NewReader(stdout), s)
		if err := cmd.Wait(); err != nil {
			return nil, fmt.Errorf("the C client: %w: %q", err, complaint.Bytes())
		}
		return sample, err
	})
}

// follow reads the C client's output, which csrc/client.c describes. It asks for the server's CPU
// time as the client's window opens and closes.
func (l load) follow(client io.Reader, s *session) (measure.Sample, error) {
	if _, err := fmt.Fscanf(client, "ready\n"); err != nil {
		return nil, err
	}
	before, err := s.ask(readCPU)
	if err != nil {
		return nil, err
	}
	var echoes, seconds, clientCPU float64
	if _, err := fmt.Fscan(client, &echoes, &seconds, &clientCPU); err != nil {
		return nil, err
	}
	after, err := s.ask(readCPU)
	if err != nil {
		return nil, err
	}
	served := (after.CPU - before.CPU).Seconds()
	sample := measure.Sample{
		serverCPU:   measure.Micros(served) / echoes,
		measure.CPU: measure.Micros(served+clientCPU) / echoes,
	}
	sample.SetRate(echoes/seconds, l.size)
	if l.conns*l.inFlight > 1 {
		return sample, nil
	}
	var median, tail float64
	if _, err := fmt.Fscan(client, &median, &tail); err != nil {
		return nil, err
	}
	sample[measure.Median] = measure.Micros(median)
	sample[measure.Tail] = measure.Micros(tail)
	return sample, nil
}

var (
	cmtimeConnect = regexp.MustCompile(`(?m)^connect\s*:\s*([\d.]+)`)
	cmtimeFailure = regexp.MustCompile(`(?i)error|fail|rejected|unreachable`)
)

// accepting returns a side on which cmtime's client connects to the server.
func (o *Options) accepting(name string, srv server) *measure.Side {
	srv.Size = small
	return o.side(name, srv, func(ctx context.Context, s *session, _ measure.Window) (measure.Sample, error) {
		took, err := timeConnects(child.Command(ctx, nil, cmtime, "-s", o.Host, "-p", s.port, "-c", o.Accepts))
		if err != nil {
			return nil, err
		}
		return measure.Sample{measure.Rate: float64(o.Accepts) / took.Seconds()}, nil
	})
}

// timeConnects runs cmtime's client, and returns how long its connect step took.
func timeConnects(cmd *exec.Cmd) (time.Duration, error) {
	const quoted = 500
	output, err := cmd.CombinedOutput()
	var took time.Duration
	if match := cmtimeConnect.FindSubmatch(output); match != nil && err == nil {
		took, err = time.ParseDuration(string(match[1]) + "ms")
	}
	if err != nil || took <= 0 {
		lastWords := output[max(0, len(output)-quoted):]
		return 0, errors.Join(fmt.Errorf("%s gave no figure: %q", cmd, lastWords), err)
	}
	// cmtime also times the connections that failed, and still exits with 0.
	if cmtimeFailure.Match(output) {
		return 0, fmt.Errorf("cmtime lost connections: %.*q", quoted, output)
	}
	return took, nil
}
