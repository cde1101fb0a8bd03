package kernel

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"regexp"
	"strconv"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

type program string

const (
	rdmaloop   program = "rdmaloop"
	cEcho      program = "c"
	cmtime     program = "cmtime"
	cDatagrams program = "c-ud"
)

type server struct {
	Program program
	Size    int
	child.Placement
	// Mode is for rdmaloop.
	echo.Mode
}

type running struct {
	pid  int
	stop func() error
}

// start returns once the server listens.
func (a Agent) start(ctx context.Context, s server, port int, w measure.Window) (running, error) {
	if err := s.PlaceDevice(); err != nil {
		return running{}, err
	}
	switch s.Program {
	case rdmaloop:
		p, err := Role.Under(s.Server()).Start(ctx, job{w, s, net.JoinHostPort(a.Host, strconv.Itoa(port))})
		if err != nil {
			return running{}, err
		}
		return running{p.PID(), p.Close}, p.Read(new(bool))
	case cEcho, cDatagrams:
		return startTool(ctx, command(ctx, s.Server(), a.Echo, "server", s.transport(), a.Host, port, max(s.Size, defaultRecvSize)), port)
	case cmtime:
		return startTool(ctx, command(ctx, s.Server(), cmtime, "-b", a.Host, "-p", port), port)
	default:
		return running{}, fmt.Errorf("there is no server %q", s.Program)
	}
}

// transport is the C program's word for the kind of QP.
func (s server) transport() string {
	if s.Program == cDatagrams {
		return "ud"
	}
	return "rc"
}

func startTool(ctx context.Context, cmd *exec.Cmd, port int) (running, error) {
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := cmd.Start(); err != nil {
		return running{}, fmt.Errorf("%w (apt install rdmacm-utils)", err)
	}
	ended := make(chan struct{})
	go func() {
		_ = cmd.Wait() // stop reads the status
		close(ended)
	}()
	stop := func() error {
		_ = cmd.Process.Kill()
		<-ended
		if cmd.ProcessState.ExitCode() > 0 {
			return fmt.Errorf("%s: %v: %.500q", cmd, cmd.ProcessState, output.Bytes())
		}
		return nil
	}
	if err := awaitListener(ctx, port, ended); err != nil {
		return running{}, errors.Join(err, stop())
	}
	return running{pid: cmd.Process.Pid, stop: stop}, nil
}

// awaitListener asks the kernel, because the stock tools do not say when they listen.
func awaitListener(ctx context.Context, port int, ended <-chan struct{}) error {
	listening := regexp.MustCompile(fmt.Sprintf(`state LISTEN .*:%d\b`, port))
	for {
		select {
		case <-ended:
			return errors.New("the server ended before it listened")
		case <-time.After(50 * time.Millisecond):
		}
		ids, err := command(ctx, nil, "rdma", "resource", "show", "cm_id").Output()
		if err != nil {
			return fmt.Errorf("list the listeners with iproute2's rdma: %w", err)
		}
		if listening.Match(ids) {
			return nil
		}
	}
}

// defaultRecvSize is that of a raw connection.
const defaultRecvSize = 4 << 10

type job struct {
	measure.Window
	Server  server
	Address string
}

// Role is the child in which rdmaloop's server runs.
var Role = child.Role[job]{Name: "rdmaloop server", Play: serve}

func serve(j job, parent child.Pipe) error {
	l := child.Must(j.Server.NewLoop(verbs.RDMACore))
	child.Must(qpactor.Listen(l, j.Address, qpactor.Config{Raw: true, RecvSize: max(j.Server.Size, defaultRecvSize)}, echo.Handler()))
	stopProfile := child.Must(j.StartProfile(""))
	child.Check(parent.Write(true))
	parent.AwaitEnd()
	return stopProfile()
}
