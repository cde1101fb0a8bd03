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
	rdmaloop      program = "rdmaloop"
	cEcho         program = "c"
	cmtime        program = "cmtime"
	sendLatency   program = "ib_send_lat"
	sendBandwidth program = "ib_send_bw"
)

type server struct {
	Program program
	Size    int
	// These are for rdmaloop.
	echo.Mode
	ZeroCopy bool
}

type running struct {
	pid int
	// startProfile may be nil.
	startProfile, stop func() error
}

// start returns once the server listens.
func (a Agent) start(ctx context.Context, s server, port int, w measure.Window) (running, error) {
	switch s.Program {
	case rdmaloop:
		p, err := Role.Start(ctx, job{w, s, net.JoinHostPort(a.Host, strconv.Itoa(port))})
		if err != nil {
			return running{}, err
		}
		return running{p.PID(), func() error { return p.Write(true) }, p.Close}, p.Read(new(bool))
	case cEcho:
		return startTool(ctx, command(ctx, a.Echo, "server", a.Host, port, max(s.Size, defaultRecvSize)), port)
	case cmtime:
		return startTool(ctx, command(ctx, string(cmtime), "-b", a.Host, "-p", port), port)
	case sendLatency, sendBandwidth:
		return startTool(ctx, command(ctx, string(s.Program), perftestArgs(port, s.Size, w.Length)...), port)
	default:
		return running{}, fmt.Errorf("there is no server %q", s.Program)
	}
}

func startTool(ctx context.Context, cmd *exec.Cmd, port int) (running, error) {
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	if err := cmd.Start(); err != nil {
		return running{}, fmt.Errorf("%w (apt install rdmacm-utils perftest)", err)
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
		ids, err := command(ctx, "rdma", "resource", "show", "cm_id").Output()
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
	l, err := j.Server.NewLoop(verbs.RDMACore)
	if err != nil {
		return err
	}
	handler := echo.Handler()
	if j.Server.ZeroCopy {
		handler.OnMessage = func(c *qpactor.Conn, m qpactor.Message) {
			buffer := m.Retain()
			if err := c.SendBuffer(buffer); err != nil {
				buffer.Release()
				c.Abort(err)
			}
		}
	}
	if _, err := qpactor.Listen(l, j.Address, qpactor.Config{Raw: true, RecvSize: max(j.Server.Size, defaultRecvSize)}, handler); err != nil {
		return err
	}
	if err := parent.Write(true); err != nil {
		return err
	}
	for parent.Read(new(bool)) == nil {
		stop, err := j.StartProfile("")
		if err != nil {
			return err
		}
		time.Sleep(j.Length)
		if err := stop(); err != nil {
			return err
		}
	}
	return nil
}
