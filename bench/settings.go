package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// settings is what the command line asks for.
type settings struct {
	measure.Plan
	parts      []string
	rows       *regexp.Regexp
	list, json bool
	many       int
	polling    echo.Polling
	// host is this host's RDMA address, and remote is that of an agent on another host. If both are
	// empty, the script named by guest boots a guest.
	host, remote, guest string
	agent               bool
	// cEcho is the path of the C echo program, once that has been given or built.
	cEcho string
	// args is the command line, to pass on to a guest.
	args []string
	// dir holds what the run compiles.
	dir string
}

func parse(args []string, stderr io.Writer) (*settings, error) {
	s := &settings{args: args}
	flags := flag.NewFlagSet("bench", flag.ContinueOnError)
	flags.SetOutput(stderr)
	parts := flags.String("parts", "a,b,c,d",
		"what to run: a (null device); c, bulk, rpc, ucx (shared memory); tcp, scale-soft (embedded, over TCP); "+
			"b, d, bulk-kernel, rpc-kernel, scale (the kernel's stack)")
	rows := flags.String("rows", ".*", "run only the rows whose whole name matches this `regexp`")
	quiet := flags.Bool("quiet", false, "do not report each turn on standard error")
	flags.BoolVar(&s.list, "list", false, "list the rows and run nothing")
	flags.BoolVar(&s.json, "json", false,
		"print one JSON object a line, with each row's name and ratio, instead of tables")
	flags.IntVar(&s.Turns, "turns", 5, "turns that each side takes")
	flags.DurationVar(&s.Length, "time", time.Second, "measured length of a turn")
	flags.StringVar(&s.ProfileDir, "cpuprofile", "",
		"write a CPU profile of each Go side's last turn to this `directory`")
	flags.IntVar(&s.many, "many", 10000, "connections in the largest runs; b accepts a tenth as many")
	flags.Var(&s.polling, "polling", "polling `mode` of rows that name none: default, events, adaptive or busy")
	flags.StringVar(&s.guest, "guest", "../scripts/rdma-guest",
		"the `script` that boots a Soft-RoCE guest for the parts on the kernel's stack, if no address is given")
	flags.StringVar(&s.host, "host", "", "run both ends of those parts here, on the RDMA device with this `address`")
	flags.BoolVar(&s.agent, "agent", false,
		"only start the servers of b on -host, for another host; it obeys whoever reaches TCP port "+agentPort)
	flags.StringVar(&s.remote, "server", "", "run the clients of b here, against the agent at this RDMA `address`")
	flags.StringVar(&s.cEcho, "cecho", "",
		"use this `program` as the C echo server and client, instead of compiling it")
	if err := flags.Parse(args); err != nil {
		return nil, err
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("unexpected argument %q; -h lists the flags", flags.Arg(0))
	}
	if err := s.check(); err != nil {
		return nil, err
	}

	pattern, err := regexp.Compile("^(?:" + *rows + ")$")
	if err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	s.rows = pattern
	s.parts = strings.Split(strings.ToLower(*parts), ",")
	s.Progress = stderr
	if *quiet {
		s.Progress = io.Discard
	}
	return s, nil
}

func (s *settings) check() error {
	if s.Turns < 1 || s.Length <= 0 || s.many < 10 {
		return errors.New("-turns and -time must be positive, and -many at least 10")
	}
	agentLacksHost := s.agent && s.host == ""
	hasBothAddresses := s.host != "" && s.remote != ""
	if agentLacksHost || hasBothAddresses {
		return errors.New("use -host alone on one host; on two, -agent -host on the server and -server on the client")
	}
	return nil
}
