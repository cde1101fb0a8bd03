package main

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/ping"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// The protocol, as docs/command.md gives it.
const (
	pingHello = "rdmaloop-ping/1"
	kindEcho  = 'e'
)

func startPingServer(t *testing.T) (address string) {
	ln, err := ping.Listen(rig.NewTidyLoop(t, loop.Config{}), testenv.ListenAddr(), nil)
	require.NoError(t, err)
	return ln.Addr().String()
}

func TestPingMeasuresAnotherProcess(t *testing.T) {
	server := testenv.Start(t, "rdmaloop", "ping", "--listen", testenv.ListenAddr())
	address := server.WaitFor("run: rdmaloop ping")
	status, out, errs := command(t, "ping", address, "--json", "--duration", "100ms", "--size", "20000")
	require.Equal(t, exitOK, status, out)
	assert.Empty(t, errs)

	report := decode[ping.Report](t, out)
	var steps []string
	for _, step := range report.Steps {
		assert.Positive(t, step.Took)
		steps = append(steps, step.Name)
	}
	assert.Equal(t, []string{"open provider", "look up", "resolve address", "resolve route", "open device", "connect", "first message", "disconnect"}, steps)
	assert.Equal(t, testenv.Device(t).String(), report.Device)
	assert.Positive(t, report.Latency.Min)
	assert.Positive(t, report.Throughput.BytesPerSecond)

	// The server's own count bears the report out. The messages that were not timed are of one byte.
	var messages uint64
	served := server.WaitFor("served")
	_, err := fmt.Sscanf(served, "%s %d messages", new(string), &messages)
	require.NoError(t, err, served)
	untimed := messages - uint64(report.Latency.Count) - report.Throughput.Bytes/uint64(report.Throughput.Size)
	if testenv.Carrier() != verbs.CarrierSharedMemory {
		assert.EqualValues(t, 2, untimed)
	}
	received := untimed + uint64(20000*report.Latency.Count) + report.Throughput.Bytes
	assert.Contains(t, served, "messages, "+console.Bytes(received))
	require.NoError(t, server.Process.Signal(os.Interrupt))
	assert.Zero(t, server.Wait())
}

func TestPingPrintsNoControlCodesUnlessOnATerminal(t *testing.T) {
	status, out, errs := command(t, "ping", "--count", "20", "--duration", "1h", "--bulk-size", "0", startPingServer(t))
	assert.Equal(t, exitOK, status)
	assert.Contains(t, out, "median of 20 round trips of 64 B")
	assert.NotContains(t, out, "throughput")
	assert.NotContains(t, out, "\r")
	assert.Empty(t, errs)
}

// interrupter stands for a user who presses Ctrl-C on seeing round trips counted.
type interrupter struct {
	strings.Builder
	interrupt func()
}

func (w *interrupter) Write(p []byte) (int, error) {
	if line := string(p); strings.Contains(line, "round trips") && !strings.Contains(line, " 0 round trips") {
		w.interrupt()
	}
	return w.Builder.Write(p)
}

func TestPingShowsProgressAndKeepsItsFiguresWhenInterrupted(t *testing.T) {
	ctx, cancel := context.WithCancel(testenv.Context(t))
	defer cancel()
	var out strings.Builder
	terminal := &interrupter{interrupt: cancel}
	status := run(ctx, []string{"ping", "--duration", "1h", startPingServer(t)}, console.Console{Out: &out, Err: terminal, Terminal: true})
	assert.Equal(t, exitFailed, status)
	assert.Contains(t, terminal.String(), "\r\x1b[K  latency          [")
	assert.Contains(t, terminal.String(), `ping failed at "latency"`)
	assert.Contains(t, out.String(), "p99.9")
}

func TestPingSaysAtWhichStepItFailedAndWhy(t *testing.T) {
	testenv.CheckLeaks(t)
	l := rig.NewTidyLoop(t, loop.Config{})
	server := func(config qpactor.Config, onMessage func(*qpactor.Conn, qpactor.Message)) string {
		ln, err := qpactor.Listen(l, testenv.ListenAddr(), config, qpactor.Handler{OnMessage: onMessage})
		require.NoError(t, err)
		return ln.Addr().String()
	}
	silent, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{OnRequest: func(*qpactor.Request) { <-t.Context().Done() }})
	require.NoError(t, err)
	likePing := qpactor.Config{PrivateData: []byte(pingHello)}
	// echoing answers what is one byte long properly, and gives the rest to other.
	echoing := func(other func(*qpactor.Conn, []byte)) string {
		return server(likePing, func(c *qpactor.Conn, m qpactor.Message) {
			if len(m.Data) == 1 {
				_ = c.Send(m.Data)
			} else {
				other(c, m.Data)
			}
		})
	}
	patient, impatient := testenv.Timeout().String(), []string{"500ms", "2s"}[testenv.Scale(0, 1)]
	for name, c := range map[string]struct{ address, timeout, step, why string }{
		"bad port":      {testenv.Host().String() + ":99999", patient, "look up", "invalid port"},
		"closed port":   {testenv.ClosedAddr(t).String(), patient, "connect", `start "rdmaloop ping --listen" there`},
		"silent server": {silent.Addr().String(), impatient, "connect", "timed out"},
		"other service": {server(qpactor.Config{}, nil), patient, "connect", "is not"},
		"raw service":   {server(qpactor.Config{Raw: true}, nil), patient, "connect", "is not"},
		"no answer":     {server(likePing, nil), impatient, "first message", "no answer for " + impatient},
		"wrong echo":    {echoing(func(c *qpactor.Conn, b []byte) { _ = c.Send(b[1:]) }), patient, "latency", "echo 1 differs"},
		"crash":         {echoing(func(c *qpactor.Conn, _ []byte) { c.Abort(nil) }), patient, "latency", "reset by the peer"},
		"stopped":       {echoing(func(c *qpactor.Conn, _ []byte) { _ = c.Close() }), patient, "latency", "closed the connection"},
		"wrong total": {echoing(func(c *qpactor.Conn, b []byte) {
			if b[0] == kindEcho {
				_ = c.Send(b)
			}
		}), patient, "throughput", "did not confirm"},
	} {
		t.Run(name, func(t *testing.T) {
			status, out, _ := command(t, "ping", c.address, "--json", "--duration", "1ms", "--timeout", c.timeout)
			assert.Equal(t, exitFailed, status)
			report := decode[ping.Report](t, out)
			assert.Equal(t, c.step, report.FailedStep, report.Error)
			assert.Contains(t, report.Error, c.why)
		})
	}
}

func TestThePingServerDropsAClientThatIsNotPing(t *testing.T) {
	address, l := startPingServer(t), rig.NewTidyLoop(t, loop.Config{})
	_, err := qpactor.Dial(testenv.Context(t), l, address, qpactor.Config{}, qpactor.Handler{})
	assert.ErrorContains(t, err, "rejected")
	for _, message := range []string{"", "?"} {
		ended := make(chan error, 1)
		c, err := qpactor.Dial(testenv.Context(t), l, address, qpactor.Config{PrivateData: []byte(pingHello), IdleTimeout: testenv.Timeout()},
			qpactor.Handler{OnClose: func(_ *qpactor.Conn, err error) { ended <- err }})
		require.NoError(t, err)
		require.NoError(t, c.Send([]byte(message)))
		assert.ErrorIs(t, <-ended, qpactor.ErrReset)
	}
}

func TestListeningOnABusyPortFails(t *testing.T) {
	status, out, _ := command(t, "ping", "--listen", "--json", startPingServer(t))
	assert.Equal(t, exitFailed, status)
	assert.Contains(t, decode[listenEvent](t, out).Error, "in use")
}

func TestPingTriesEachAddressOfAName(t *testing.T) {
	testenv.RequireIPv6(t)
	ln, err := ping.Listen(rig.NewLoop(t, loop.Config{}), netip.AddrPortFrom(testenv.Host6(), 0).String(), nil)
	require.NoError(t, err)
	address := fmt.Sprintf("%s:%d", testenv.Name(t, testenv.Host(), testenv.Host6()), ln.Addr().Port())
	status, out, errs := command(t, "ping", "--count", "1", "--bulk-size", "0", address)
	assert.Equal(t, exitOK, status, errs)
	assert.Contains(t, out, " to "+ln.Addr().String())
}
