package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"strings"
	"time"
)

const (
	defaultPort = "7471"
	// mostRoundTrips bounds the memory of the samples.
	mostRoundTrips = 10_000_000
)

const pingHelp = `Usage: rdmaloop ping --listen [ADDRESS]     at one end
       rdmaloop ping [OPTIONS] HOST[:PORT]  at the other

Times each step of a connection, then round trips, then a one-way stream. If a
step fails, it says which and why. The port is ` + defaultPort + ` unless given.

  --listen        answer pings until interrupted, on every device or at ADDRESS
  --size N        bytes in a round trip (64)
  --count N       stop the round trips after N, if that comes before --duration
  --bulk-size N   bytes in a message of the stream (65536); 0 skips the stream
  --duration D    time for the round trips, and again for the stream (2s)
  --timeout D     how long a step may go without an answer (5s)
  --json          print one JSON report; with --listen, a line for each event

Exit status: 0 if every step worked, 1 if one failed, 2 for a wrong command line.
`

type pingOptions struct {
	address               string
	listen, json          bool
	size, count, bulkSize int
	duration, timeout     time.Duration
}

func pingCommand(ctx context.Context, args []string, con console) (status int) {
	o, err := parsePing(args)
	if err != nil {
		return con.refuse("ping", pingHelp, err)
	}
	if o.listen {
		return listenForPings(ctx, o, con)
	}
	p := pinger{pingOptions: o, con: con}
	if p.run(ctx); p.report.FailedStep != "" {
		status = exitFailed
	}
	if o.json {
		return finishJSON(con, p.report, status)
	}
	if status != exitOK {
		fmt.Fprintf(con.err, "\nping failed at %q:\n  %s\n", p.report.FailedStep, wrap(p.report.Error, 2))
	}
	return status
}

func parsePing(args []string) (o pingOptions, err error) {
	flags := flag.NewFlagSet("ping", flag.ContinueOnError)
	flags.BoolVar(&o.listen, "listen", false, "")
	flags.BoolVar(&o.json, "json", false, "")
	flags.IntVar(&o.size, "size", 64, "")
	flags.IntVar(&o.count, "count", mostRoundTrips, "")
	flags.IntVar(&o.bulkSize, "bulk-size", 64<<10, "")
	flags.DurationVar(&o.duration, "duration", 2*time.Second, "")
	flags.DurationVar(&o.timeout, "timeout", 5*time.Second, "")
	operands, err := parse(flags, args)
	if err != nil {
		return o, err
	}
	flags.Visit(func(f *flag.Flag) {
		if o.listen && f.Name != "listen" && f.Name != "json" {
			err = fmt.Errorf("--%s is for the end that dials, not for --listen", f.Name)
		}
	})
	switch {
	case err != nil:
	case len(operands) > 1:
		err = fmt.Errorf("give one address, not %q", operands)
	case len(operands) == 0 && !o.listen:
		err = errors.New("give the host to ping, or --listen")
	case o.size < 1 || o.size > largestPing:
		err = fmt.Errorf("--size must be from 1 to %d", largestPing)
	case o.bulkSize < 0 || o.bulkSize > largestPing:
		err = fmt.Errorf("--bulk-size must be from 0 to %d", largestPing)
	case o.count < 1 || o.count > mostRoundTrips:
		err = fmt.Errorf("--count must be from 1 to %d", mostRoundTrips)
	case o.duration <= 0 || o.timeout <= 0:
		err = errors.New("--duration and --timeout must be more than 0")
	}
	o.address = withPort(strings.Join(operands, ""))
	return o, err
}

func withPort(address string) string {
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), defaultPort)
}
