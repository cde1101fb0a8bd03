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
	"slices"
	"strconv"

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
	if err := errors.Join(json.NewEncoder(s.conn).Encode(request), s.replies.Decode(&answer)); err != nil {
		return answer, fmt.Errorf("talk to the agent: %w", err)
	}
	if answer.Err != "" {
		return answer, fmt.Errorf("the agent reports %q", answer.Err)
	}
	return answer, nil
}

var labels = map[program]string{cEcho: "C", cDatagrams: "C", cmtime: "its own server"}

type client func(context.Context, *session, measure.Window) (measure.Sample, error)

func (o *Options) side(name string, srv server, drive client) *measure.Side {
	return &measure.Side{Name: name, Label: labels[srv.Program], Turn: func(ctx context.Context, w measure.Window) (measure.Sample, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", o.Agent)
		if err != nil {
			return nil, fmt.Errorf("reach the agent; is bench -agent running on the server? %w", err)
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		s := &session{conn: conn, replies: json.NewDecoder(conn)}
		started, err := s.ask(startRequest{protocolVersion, name, srv})
		if err != nil {
			return nil, err
		}
		s.port = started.Port
		sample, err := drive(ctx, s, w)
		_, stopErr := s.ask(stopServer)
		return sample, errors.Join(err, stopErr)
	}}
}

// load is what the C client does.
type load struct {
	size, conns, inFlight int
	child.Placement
}

func (o *Options) echoing(name string, srv server, l load) *measure.Side {
	srv.Size, srv.Placement = l.size, l.Placement
	return o.side(name, srv, func(ctx context.Context, s *session, w measure.Window) (measure.Sample, error) {
		cmd := command(ctx, l.Client(), o.Echo, "client", srv.transport(), o.Host, s.port,
			l.size, l.conns, l.inFlight, w.WarmUp().Seconds(), w.Length.Seconds())
		var complaint bytes.Buffer
		cmd.Stderr = &complaint
		stdout, err := cmd.StdoutPipe()
		if err := errors.Join(err, cmd.Start()); err != nil {
			return nil, err
		}
		sample, err := l.follow(bufio.NewReader(stdout), s)
		if err := cmd.Wait(); err != nil {
			return nil, fmt.Errorf("the C client: %w: %q", err, complaint.Bytes())
		}
		return sample, err
	})
}

func (l load) follow(client io.Reader, s *session) (measure.Sample, error) {
	if _, err := fmt.Fscanf(client, "ready\n"); err != nil {
		return nil, err
	}
	before, err := s.ask(readCPU)
	if err != nil {
		return nil, err
	}
	var echoes, seconds, clientCPU, median, tail float64
	if _, err := fmt.Fscan(client, &echoes, &seconds, &clientCPU); err != nil {
		return nil, err
	}
	after, err := s.ask(readCPU)
	if err != nil {
		return nil, err
	}
	rate, served := echoes/seconds, (after.CPU - before.CPU).Seconds()
	sample := measure.Sample{
		measure.Rate: rate, measure.Bandwidth: rate * float64(l.size) / 1e6,
		serverCPU: 1e6 * served / echoes, measure.CPU: 1e6 * (served + clientCPU) / echoes,
	}
	if l.conns*l.inFlight == 1 {
		_, err = fmt.Fscan(client, &median, &tail)
		sample[measure.Median], sample[measure.Tail] = 1e6*median, 1e6*tail
	}
	return sample, err
}

var (
	cmtimeConnect = regexp.MustCompile(`(?m)^connect\s*:\s*([\d.]+)`)
	cmtimeFailure = regexp.MustCompile(`(?i)error|fail|rejected|unreachable`)
)

func (o *Options) accepting(name string, srv server) *measure.Side {
	srv.Size = small
	return o.side(name, srv, func(ctx context.Context, s *session, _ measure.Window) (measure.Sample, error) {
		cmd := command(ctx, nil, cmtime, "-s", o.Host, "-p", s.port, "-c", o.Accepts)
		// cmtime times connections that failed too, and exits with 0.
		milliseconds, output, err := figureFrom(cmd, cmtimeConnect)
		if err == nil && cmtimeFailure.Match(output) {
			err = fmt.Errorf("cmtime lost connections: %.500q", output)
		}
		return measure.Sample{measure.Rate: float64(o.Accepts) / milliseconds * 1e3}, err
	})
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

// command runs args under another command, which may be empty.
func command(ctx context.Context, under []string, args ...any) *exec.Cmd {
	words := slices.Clone(under)
	for _, arg := range args {
		words = append(words, fmt.Sprint(arg))
	}
	return exec.CommandContext(ctx, words[0], words[1:]...)
}
