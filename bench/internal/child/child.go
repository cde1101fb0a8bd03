// Package child runs a side of a benchmark in a process of its own, so that no
// turn inherits another's heap, threads or libraries.
package child

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"
)

const roleVariable = "RDMALOOP_BENCH_ROLE"

// Pipe carries JSON values between a parent and its child.
type Pipe struct {
	in  *json.Decoder
	out *json.Encoder
}

// Read waits for the other end's next value.
func (p Pipe) Read(value any) error { return p.in.Decode(value) }

// Write sends a value.
func (p Pipe) Write(value any) error { return p.out.Encode(value) }

// AwaitEnd returns when the parent has no more use for this child.
func (p Pipe) AwaitEnd() { _ = p.Read(new(json.RawMessage)) }

// Role is something that a child can be asked to do, given a job of type J.
type Role[J any] struct {
	Name  string
	Play  func(job J, parent Pipe) error
	under []string
}

// Under returns the role as run by a command, such as taskset.
func (r Role[J]) Under(command []string) Role[J] {
	r.under = command
	return r
}

// PlayIfAsked plays the role and exits, if this process was started for it.
func (r Role[J]) PlayIfAsked() {
	if os.Getenv(roleVariable) != r.Name {
		return
	}
	parent := Pipe{json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)}
	var job J
	err := parent.Read(&job)
	if err == nil {
		err = r.Play(job, parent)
	}
	Exit(err)
}

// Exit ends a child, from any goroutine. The parent reports err.
func Exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Check ends a child if err is not nil.
func Check(err error) {
	if err != nil {
		Exit(err)
	}
}

// Must is [Check] for a call with a result.
func Must[T any](result T, err error) T {
	Check(err)
	return result
}

// Process is a running child. Close it.
type Process struct {
	pipe   Pipe
	name   string
	cmd    *exec.Cmd
	stdin  io.Closer
	stderr bytes.Buffer
	ctx    context.Context
}

// Start runs this program again in the role, with more environment variables. ctx's end kills it.
func (r Role[J]) Start(ctx context.Context, job J, env ...string) (*Process, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	words := append(slices.Clone(r.under), self)
	p := &Process{name: r.Name, cmd: exec.CommandContext(ctx, words[0], words[1:]...), ctx: ctx}
	p.cmd.Env = append(append(os.Environ(), env...), roleVariable+"="+r.Name)
	p.cmd.Stderr, p.cmd.WaitDelay = &p.stderr, time.Second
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
	p.pipe, p.stdin = Pipe{json.NewDecoder(stdout), json.NewEncoder(stdin)}, stdin
	if err := p.Write(job); err != nil {
		return nil, err
	}
	return p, nil
}

// Run starts a child, reads its one answer and waits for its end.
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

// PID is the child's process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Read waits for the child's next value. If it fails, the child has ended.
func (p *Process) Read(value any) error { return p.explain(p.pipe.Read(value)) }

// Write sends the child a value. If it fails, the child has ended.
func (p *Process) Write(value any) error { return p.explain(p.pipe.Write(value)) }

func (p *Process) explain(err error) error {
	if err == nil {
		return nil
	}
	if cause := p.Close(); cause != nil {
		return cause
	}
	return fmt.Errorf("%s: %w", p.name, err)
}

// Close tells the child to end, waits for it, and returns its complaint if it had one.
func (p *Process) Close() error {
	if p.cmd.ProcessState != nil {
		return nil
	}
	_ = p.stdin.Close()
	if err := p.cmd.Wait(); err != nil {
		return fmt.Errorf("%s: %s (%w)", p.name, strings.TrimSpace(p.stderr.String()), errors.Join(err, context.Cause(p.ctx)))
	}
	return nil
}
