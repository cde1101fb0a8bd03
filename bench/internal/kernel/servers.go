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

// server describes the server that a client asks the agent to start.
type server struct {
	Program program
	// Size is that of the largest message.
	Size int
	child.Placement
	// Mode applies only to rdmaloop.
	echo.Mode
}

// running is a server that has been started.
type running struct {
	pid  int
	stop func() error
}

// start starts a server, and returns once it listens.
func (a Agent) start(ctx context.Context, s server, port int, w measure.Window) (running, error) {
	if err := s.PlaceDevice(); err != nil {
		return running{}, err
	}
	switch s.Program {
	case rdmaloop:
		address := net.JoinHostPort(a.Host, strconv.Itoa(port))
		return startRdmaloop(ctx, job{Window: w, Server: s, Address: address})
	case cEcho, cDatagrams:
		cmd := child.Command(ctx, s.Server(), a.Echo, "server", s.transport(), a.Host, port, s.recvSize())
		return startTool(ctx, cmd, port)
	case cmtime:
		return startTool(ctx, child.Command(ctx, s.Server(), cmtime, "-b", a.Host, "-p", port), port)
	default:
		return running{}, fmt.Errorf("there is no server %q", s.Program)
	}
}

// recvSize returns the size of the server's receives, which is at least a raw connection's default.
func (s server) recvSize() int {
	const defaultRecvSize = 4 << 10
	return max(s.Size, defaultRecvSize)
}

// transport returns the C program's word for the kind of QP.
func (s server) transport() string {
	if s.Program == cDatagrams {
		return "ud"
	}
	return "rc"
}

func startRdmaloop(ctx context.Context, j job) (running, error) {
	p, err := Role.Under(j.Server.Server()).Start(ctx, j)
	if err != nil {
		return running{}, err
	}
	var listening bool
	if err := p.Read(&listening); err != nil {
		return running{}, err
	}
	return running{pid: p.PID(), stop: p.Close}, nil
}

// startTool starts a server that is another program, and returns once it listens on the port.
func startTool(ctx context.Context, cmd *exec.Cmd, port int) (running, error) {
	var output bytes.Buffer
	cmd.Stdout = &output
	cmd.Stderr = &output
	if err := cmd.Start(); err != nil {
		return running{}, fmt.Errorf("%w (apt install rdmacm-utils)", err)
	}
	ended := make(chan struct{})
	go func() {
		_ = cmd.Wait() // stop reads the exit status.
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
		ids, err := child.Command(ctx, nil, "rdma", "resource", "show", "cm_id").Output()
		if err != nil {
			return fmt.Errorf("list the listeners with iproute2's rdma: %w", err)
		}
		if listening.Match(ids) {
			return nil
		}
	}
}

type job struct {
	measure.Window
	Server  server
	Address string
}

// Role is the child in which rdmaloop's server runs.
var Role = child.Role[job]{Name: "rdmaloop server", Play: serve}

func serve(j job, parent child.Pipe) error {
	l := child.Must(j.Server.NewLoop(verbs.RDMACore))
	config := qpactor.Config{Raw: true, RecvSize: j.Server.recvSize()}
	child.Must(qpactor.Listen(l, j.Address, config, echo.Handler()))
	stopProfile := child.Must(j.StartProfile(""))
	child.Check(parent.Write(true))
	parent.AwaitEnd()
	return stopProfile()
}
