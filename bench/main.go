// Command bench compares rdmaloop with C, with a thin cgo binding and with TCP
// frameworks, and prints Markdown tables. docs/performance.md gives the method.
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
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/loopback"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/bench/internal/nulldev"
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
	loopback.Server.PlayIfAsked()
	loopback.Client.PlayIfAsked()
}

type settings struct {
	measure.Plan
	parts          []string
	rows           *regexp.Regexp
	list           bool
	inFlight, many int
	polling        echo.Polling
	// dir holds what the run compiles.
	dir string
}

func parse(args []string, stderr io.Writer) (*settings, error) {
	s := &settings{}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(stderr)
	parts := flags.String("parts", "a,c", "what to run: a (null device), c (soft against TCP)")
	rows := flags.String("rows", ".*", "run only the rows whose whole name matches this `regexp`")
	flags.BoolVar(&s.list, "list", false, "list the rows and run nothing")
	flags.IntVar(&s.Turns, "turns", 5, "turns that each side takes")
	flags.DurationVar(&s.Length, "time", time.Second, "measured length of a turn")
	flags.StringVar(&s.ProfileDir, "cpuprofile", "", "write a CPU profile of each Go side's last turn to this `directory`")
	quiet := flags.Bool("quiet", false, "do not report each turn on standard error")
	flags.IntVar(&s.inFlight, "inflight", 8, "messages in flight on each connection under load")
	flags.IntVar(&s.many, "many", 10000, "connections in the largest runs")
	flags.Var(&s.polling, "polling", "polling `mode` of rows that name none: default, events, adaptive or busy")
	err := flags.Parse(args)
	switch {
	case err != nil:
		return nil, err
	case flags.NArg() > 0:
		return nil, fmt.Errorf("unexpected argument %q; -h lists the flags", flags.Arg(0))
	case s.Turns < 1 || s.Length <= 0 || s.many < 10:
		return nil, errors.New("-turns and -time must be positive, and -many at least 10")
	case s.inFlight < 1 || s.inFlight > 16:
		return nil, errors.New("-inflight must be from 1 to 16, the receives of a raw connection")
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
		if err := os.MkdirAll(s.ProfileDir, 0o755); err != nil {
			return err
		}
	}
	if s.dir, err = os.MkdirTemp("", "rdmaloop-bench"); err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(s.dir) }()

	parts, err := s.chosenParts()
	if err != nil {
		return err
	}
	for _, p := range parts {
		if err := s.runPart(ctx, p, stdout); err != nil {
			return fmt.Errorf("part %s: %w", p.name, err)
		}
	}
	return nil
}

type part struct {
	name, title string
	rows        []measure.Row
	prepare     func(context.Context) error
}

func (s *settings) allParts() []part {
	null := nulldev.Options{Dir: filepath.Join(s.dir, "null"), InFlight: s.inFlight, ManyConns: s.many, Polling: s.polling}
	return []part{{
		name: "a", rows: null.Rows(),
		title:   fmt.Sprintf("Null device, per 64-byte echo, 64 connections with %d in flight on each", s.inFlight),
		prepare: func(ctx context.Context) error { return nulldev.Build(ctx, null.Dir) },
	}, {
		name: "c", rows: loopback.Options{InFlight: s.inFlight, Polling: s.polling}.Rows(),
		title: "The soft provider against TCP on loopback, 64-byte messages",
	}}
}

func (s *settings) chosenParts() (chosen []part, err error) {
	all := s.allParts()
	for _, name := range s.parts {
		index := slices.IndexFunc(all, func(p part) bool { return p.name == name })
		if index < 0 {
			return nil, fmt.Errorf("there is no part %q; -h lists them", name)
		}
		p := all[index]
		p.rows = slices.DeleteFunc(slices.Clone(p.rows), func(row measure.Row) bool { return !s.rows.MatchString(row.Name) })
		if len(p.rows) > 0 {
			chosen = append(chosen, p)
		}
	}
	if len(chosen) == 0 {
		return nil, errors.New("-rows matches no row of these parts; -list names them")
	}
	return chosen, nil
}

func (s *settings) runPart(ctx context.Context, p part, stdout io.Writer) error {
	if s.list {
		for _, row := range p.rows {
			fmt.Fprintf(stdout, "%s  %-28s %s\n", p.name, row.Name, row.Measure)
		}
		return nil
	}
	if p.prepare != nil {
		if err := p.prepare(ctx); err != nil {
			return err
		}
	}
	results, err := s.Run(ctx, p.rows)
	if err != nil {
		return err
	}
	fmt.Fprintf(stdout, "%s. Medians of %d turns of %v, %s polling.\n\n", p.title, s.Turns, s.Length, s.polling)
	results.Print(stdout, p.rows)
	fmt.Fprintln(stdout)
	return nil
}
