// Command bench compares rdmaloop with C, a thin cgo binding, UCX and TCP frameworks. README.md gives the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/kernel"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/bench/internal/nulldev"
	"github.com/rdmaloop/rdmaloop/bench/internal/pair"
	"github.com/rdmaloop/rdmaloop/bench/internal/scale"
)

func main() {
	playRole()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

// playRole returns only in a process that is not one of the benchmark's own children.
func playRole() {
	nulldev.Role.PlayIfAsked()
	kernel.Role.PlayIfAsked()
	pair.Server.PlayIfAsked()
	pair.Client.PlayIfAsked()
	scale.Server.PlayIfAsked()
	scale.Client.PlayIfAsked()
}

type settings struct {
	measure.Plan
	parts      []string
	rows       *regexp.Regexp
	list, json bool
	many       int
	polling    echo.Polling
	// host and remote are RDMA addresses of this host and of an agent's. With neither, guest is booted.
	host, remote, guest string
	agent               bool
	cEcho               string
	// args is the command line, to pass on to a guest.
	args []string
	// dir holds what the run compiles.
	dir string
}

func parse(args []string, stderr io.Writer) (*settings, error) {
	s := &settings{args: args}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(stderr)
	parts := flags.String("parts", "a,b,c,d", "what to run: a (null device), b (against C on the kernel's stack), c (soft against TCP), "+
		"d (against UCX on the kernel's stack), bulk, bulk-kernel, rpc, rpc-kernel, scale, scale-soft")
	rows := flags.String("rows", ".*", "run only the rows whose whole name matches this `regexp`")
	flags.BoolVar(&s.list, "list", false, "list the rows and run nothing")
	flags.BoolVar(&s.json, "json", false, "print one JSON object a line, with each row's name and ratio, instead of tables")
	flags.IntVar(&s.Turns, "turns", 5, "turns that each side takes")
	flags.DurationVar(&s.Length, "time", time.Second, "measured length of a turn")
	flags.StringVar(&s.ProfileDir, "cpuprofile", "", "write a CPU profile of each Go side's last turn to this `directory`")
	quiet := flags.Bool("quiet", false, "do not report each turn on standard error")
	flags.IntVar(&s.many, "many", 10000, "connections in the largest runs; b accepts a tenth as many")
	flags.Var(&s.polling, "polling", "polling `mode` of rows that name none: default, events, adaptive or busy")
	flags.StringVar(&s.guest, "guest", "../scripts/rdma-guest", "the `script` that boots a Soft-RoCE guest for the parts on the kernel's stack, if no address is given")
	flags.StringVar(&s.host, "host", "", "run both ends of those parts here, on the RDMA device with this `address`")
	flags.BoolVar(&s.agent, "agent", false, "only start the servers of b on -host, for another host; it obeys whoever reaches TCP port "+agentPort)
	flags.StringVar(&s.remote, "server", "", "run the clients of b here, against the agent at this RDMA `address`")
	flags.StringVar(&s.cEcho, "cecho", "", "use this `program` as the C echo server and client, instead of compiling it")
	err := flags.Parse(args)
	switch {
	case err != nil:
		return nil, err
	case flags.NArg() > 0:
		return nil, fmt.Errorf("unexpected argument %q; -h lists the flags", flags.Arg(0))
	case s.Turns < 1 || s.Length <= 0 || s.many < 10:
		return nil, errors.New("-turns and -time must be positive, and -many at least 10")
	case s.agent && s.host == "", s.host != "" && s.remote != "":
		return nil, errors.New("use -host alone on one host; on two, -agent -host on the server and -server on the client")
	}
	s.parts, s.Progress = strings.Split(strings.ToLower(*parts), ","), stderr
	if *quiet {
		s.Progress = io.Discard
	}
	if s.rows, err = regexp.Compile("^(?:" + *rows + ")$"); err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	return s, nil
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	s, err := parse(args, stderr)
	if err != nil {
		return err
	}
	if s.ProfileDir != "" {
		if s.ProfileDir, err = filepath.Abs(s.ProfileDir); err != nil {
			return err
		}
		if err := os.MkdirAll(s.ProfileDir, 0o755); err != nil {
			return err
		}
	}
	if s.dir, err = os.MkdirTemp("", "rdmaloop-bench"); err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(s.dir) }()

	if s.agent {
		return s.runAgent(ctx, stderr)
	}
	parts, err := s.chosenParts()
	if err != nil {
		return err
	}
	var failures error
	for _, p := range parts {
		if s.list {
			p.list(stdout)
			continue
		}
		if err := s.runPart(ctx, p, stdout, stderr); err != nil {
			failures = errors.Join(failures, fmt.Errorf("part %s: %w", p.name, err))
		}
	}
	return failures
}
