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

// In a session the client sends a startRequest, any number of readCPU, and then stopServer. The
// agent answers each with a reply.
const (
	protocolVersion = 2
	readCPU         = "cpu"
	stopServer      = "stop"

	maxRequestBytes = 64 << 10
	maxSession      = time.Hour
	// Each server gets a port of its own, so that none waits for the last one's connections to go.
	firstPort = 7471
	ports     = 1000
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
	requests := json.NewDecoder(io.LimitReader(conn, maxRequestBytes))
	replies := json.NewEncoder(conn)
	var last reply
	if err := a.converse(ctx, requests, replies, port); err != nil {
		last.Err = err.Error()
	}
	_ = replies.Encode(last) // The client may have gone.
}

// converse runs one server for as long as its client wants. The caller sends the last reply.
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

	answer := reply{Port: port}
	for {
		if err := replies.Encode(answer); err != nil {
			return err
		}
		var request string
		if err := requests.Decode(&request); err != nil {
			return err
		}
		if request != readCPU {
			return nil
		}
		answer.CPU, err = measure.CPUTimeOf(server.pid)
		if err != nil {
			return err
		}
	}
}
