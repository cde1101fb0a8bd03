// Package child runs each side of a benchmark in a process of its own, so that no turn inherits
// another's heap, threads or libraries.
//
// The parent starts this same program again in a [Role], and the two exchange JSON over the child's
// standard input and output. This file is the child's half, and process.go is the parent's.
package child

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"
)

const roleVariable = "RDMALOOP_BENCH_ROLE"

// Pipe carries JSON values between a parent and its child.
type Pipe struct {
	in  *json.Decoder
	out *json.Encoder
}

func newPipe(in io.Reader, out io.Writer) Pipe {
	return Pipe{in: json.NewDecoder(in), out: json.NewEncoder(out)}
}

// Read waits for the other end's next value.
func (p Pipe) Read(value any) error { return p.in.Decode(value) }

// Write sends a value.
func (p Pipe) Write(value any) error { return p.out.Encode(value) }

// AwaitEnd returns when the parent has no more use for this child.
func (p Pipe) AwaitEnd() { _ = p.Read(new(json.RawMessage)) }

// Role is something that a child can be asked to do, given a job of type J.
type Role[J any] struct {
	Name string
	Play func(job J, parent Pipe) error
	// under is the command that the child runs under, if any.
	under []string
}

// PlayIfAsked plays the role and exits, if this process was started for that role.
func (r Role[J]) PlayIfAsked() {
	if os.Getenv(roleVariable) != r.Name {
		return
	}
	parent := newPipe(os.Stdin, os.Stdout)
	var job J
	Check(parent.Read(&job))
	Exit(r.Play(job, parent))
}

// Exit ends a child, and may be called from any goroutine. The parent reports err.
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

// Must returns result, or ends a child if err is not nil.
func Must[T any](result T, err error) T {
	Check(err)
	return result
}

// Ended returns the error for something that should have lasted the whole turn. cause may be nil.
func Ended(what string, cause error) error { return errors.Join(errors.New(what+" ended"), cause) }

// Await polls done until it reports true. It fails, naming what it waited for, if that takes so
// long that the turn must have stalled.
func Await(what string, done func() bool) error {
	const timeout = 30 * time.Second
	deadline := time.Now().Add(timeout)
	for !done() {
		if time.Now().After(deadline) {
			return fmt.Errorf("%s did not come within %v", what, timeout)
		}
		time.Sleep(time.Millisecond)
	}
	return nil
}
