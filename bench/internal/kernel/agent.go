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

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// A session is a startRequest, any number of readCPU, and stopServer. Each gets a reply.
const (
	protocolVersion = 2
	readCPU         = "cpu"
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
}

type reply struct {
	Port int
	// CPU is the time that the server has used so far.
	CPU time.Duration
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
	var window measure.Window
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
		if err := errors.Join(replies.Encode(answer), requests.Decode(&request)); err != nil || request != readCPU {
			return err
		}
		if answer.CPU, err = measure.CPUTimeOf(server.pid); err != nil {
			return err
		}
	}
}
