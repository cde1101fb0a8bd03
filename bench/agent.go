package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"path/filepath"

	"github.com/rdmaloop/rdmaloop/bench/internal/kernel"
)

// agentPort is the TCP port on which an agent takes its orders from another host.
const agentPort = "7470"

// buildEcho compiles the C echo program, unless there is one already.
func (s *settings) buildEcho(ctx context.Context) (err error) {
	if s.cEcho == "" {
		s.cEcho, err = kernel.Build(ctx, filepath.Join(s.dir, "kernel"))
	}
	return err
}

// prepareKernel finds the agent on another host, or starts one on loopback.
func (s *settings) prepareKernel(ctx context.Context, o *kernel.Options) error {
	if err := s.buildEcho(ctx); err != nil {
		return err
	}
	o.Echo = s.cEcho
	if s.remote != "" {
		o.Agent = net.JoinHostPort(s.remote, agentPort)
		return nil
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	o.Agent = listener.Addr().String()
	go func() { _ = s.newAgent().Serve(ctx, listener) }() // If it fails, so does the next turn.
	return nil
}

func (s *settings) newAgent() kernel.Agent {
	return kernel.Agent{Host: s.host, Echo: s.cEcho, ProfileDir: s.ProfileDir}
}

// runAgent serves another host until ctx ends.
func (s *settings) runAgent(ctx context.Context, stderr io.Writer) error {
	if err := s.buildEcho(ctx); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(s.host, agentPort))
	if err != nil {
		return err
	}
	fmt.Fprintf(stderr, "serving until interrupted; on the other host run bench -parts b -server %s\n", s.host)
	err = s.newAgent().Serve(ctx, listener)
	if ctx.Err() != nil {
		return nil // An interrupt is the usual way to stop an agent.
	}
	return err
}
