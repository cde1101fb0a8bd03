// Command bench compares rdmaloop with C, a thin cgo binding, UCX and TCP frameworks. README.md
// gives the method and the figures.
//
// Start at parts.go, which lists the tables. Each takes its rows from a package under internal.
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
	"syscall"

	"github.com/rdmaloop/rdmaloop/bench/internal/kernel"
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
	pair.Roles.PlayIfAsked()
	scale.Roles.PlayIfAsked()
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	s, err := parse(args, stderr)
	if err != nil {
		return err
	}
	if err := s.makeFolders(); err != nil {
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

// makeFolders makes the folder for profiles, if one is wanted, and a temporary one for the run.
func (s *settings) makeFolders() (err error) {
	if s.ProfileDir != "" {
		s.ProfileDir, err = filepath.Abs(s.ProfileDir)
		if err != nil {
			return err
		}
		if err := os.MkdirAll(s.ProfileDir, 0o755); err != nil {
			return err
		}
	}
	s.dir, err = os.MkdirTemp("", "rdmaloop-bench")
	return err
}
