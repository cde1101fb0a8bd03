package child

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
)

// Command returns a command whose words are those of under, which may be empty, and then args.
func Command(ctx context.Context, under []string, args ...any) *exec.Cmd {
	words := slices.Clone(under)
	for _, arg := range args {
		words = append(words, fmt.Sprint(arg))
	}
	return exec.CommandContext(ctx, words[0], words[1:]...)
}

// Process is a running child. The caller must close it.
type Process struct {
	pipe   Pipe
	name   string
	cmd    *exec.Cmd
	stdin  io.Closer
	stderr bytes.Buffer
	ctx    context.Context
}

// Under returns a role whose child runs under a command, such as taskset.
func (r Role[J]) Under(command []string) Role[J] {
	r.under = command
	return r
}

// Start runs this program again in the role, with env added to its environment. The child is killed
// when ctx ends.
func (r Role[J]) Start(ctx context.Context, job J, env ...string) (*Process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	p := &Process{name: r.Name, cmd: Command(ctx, r.under, self), ctx: ctx}
	p.cmd.Env = slices.Concat(os.Environ(), env, []string{roleVariable + "=" + r.Name})
	p.cmd.Stderr = &p.stderr
	p.cmd.WaitDelay = time.Second
	stdin, err := p.cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := p.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	p.pipe = newPipe(stdout, stdin)
	p.stdin = stdin
	if err := p.Write(job); err != nil {
		return nil, err
	}
	return p, nil
}

// Run starts a child, reads its one answer and waits for it to end.
func (r Role[J]) Run(ctx context.Context, job J, answer any, env ...string) error {
	p, err := r.Start(ctx, job, env...)
	if err != nil {
		return err
	}
	if err := p.Read(answer); err != nil {
		return err
	}
	return p.Close()
}

// PID returns the child's process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Read waits for the child's next value. If it fails, the child has ended.
func (p *Process) Read(value any) error { return p.explain(p.pipe.Read(value)) }

// Write sends the child a value. If it fails, the child has ended.
func (p *Process) Write(value any) error { return p.explain(p.pipe.Write(value)) }

// explain replaces an error of the pipe with the child's own, which says more.
func (p *Process) explain(err error) error {
	if err == nil {
		return nil
	}
	if cause := p.Close(); cause != nil {
		return cause
	}
	return fmt.Errorf("%s: %w", p.name, err)
}

// Close tells the child to end, waits for it, and returns its error if it failed.
func (p *Process) Close() error {
	if p.cmd.ProcessState != nil {
		return nil
	}
	_ = p.stdin.Close()
	if err := p.cmd.Wait(); err != nil {
		output := strings.TrimSpace(p.stderr.String())
		return fmt.Errorf("%s: %s (%w)", p.name, output, errors.Join(err, context.Cause(p.ctx)))
	}
	return nil
}

// Pair is a server and its client, which get the same job.
type Pair[J any] struct {
	// Server listens, and writes its address to the parent.
	Server Role[J]
	// Client gets that address from the parent, and writes true once its load runs.
	Client Role[J]
}

// PlayIfAsked plays one of the two roles and exits, if this process was started for that role.
func (p Pair[J]) PlayIfAsked() {
	p.Server.PlayIfAsked()
	p.Client.PlayIfAsked()
}

// Run starts both children, calls use once the client's load runs, and then closes both. It adds
// env to the environment of each.
func (p Pair[J]) Run(
	ctx context.Context, job J, at Placement, use func(server, client *Process) error, env ...string,
) (err error) {
	if err := at.PlaceDevice(); err != nil {
		return err
	}
	server, err := p.Server.Under(at.Server()).Start(ctx, job, env...)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	var address string
	if err := server.Read(&address); err != nil {
		return err
	}

	client, err := p.Client.Under(at.Client()).Start(ctx, job, env...)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()
	if err := client.Write(address); err != nil {
		return err
	}
	var running bool
	if err := client.Read(&running); err != nil {
		return err
	}
	return use(server, client)
}
