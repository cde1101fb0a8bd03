package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/ping"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// maxRoundTrips limits the memory that ping uses, since it keeps the time of every round trip.
const maxRoundTrips = 10_000_000

const pingHelp = `Usage: rdmaloop ping --listen [ADDRESS]     at one end
       rdmaloop ping [OPTIONS] HOST[:PORT]  at the other

Times each step of a connection, then round trips, then a one-way stream. If a
step fails, it says which and why. The port is ` + defaultPort + ` unless given. On the
embedded provider it says whether a busy connection uses shared memory or TCP.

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
	ping.Config
	listen, json bool
}

func pingCommand(ctx context.Context, args []string, con console.Console) (status int) {
	o, err := parsePing(args)
	if err != nil {
		return printUsage(con, "ping", pingHelp, err)
	}
	con.JSON = o.json
	if o.listen {
		s := &server{command: "ping", console: con}
		return s.run(ctx, loop.Config{Inline: true}, func(l *loop.Loop) (*qpactor.Listener, error) {
			return ping.Listen(l, o.Address, s.logClient)
		})
	}

	report := ping.Run(ctx, o.Config, con)
	status = exitOK
	if report.FailedStep != "" {
		status = exitFailed
	}
	if o.json {
		return finishJSON(con, report, status)
	}
	if status == exitFailed {
		fmt.Fprintf(con.Err, "\nping failed at %q:\n  %s\n", report.FailedStep, console.Wrap(report.Error, 2))
	}
	return status
}

func parsePing(args []string) (pingOptions, error) {
	var o pingOptions
	flags := flag.NewFlagSet("ping", flag.ContinueOnError)
	flags.BoolVar(&o.listen, "listen", false, "")
	flags.BoolVar(&o.json, "json", false, "")
	flags.IntVar(&o.Size, "size", 64, "")
	flags.IntVar(&o.Count, "count", maxRoundTrips, "")
	flags.IntVar(&o.BulkSize, "bulk-size", 64<<10, "")
	flags.DurationVar(&o.Duration, "duration", 2*time.Second, "")
	flags.DurationVar(&o.Timeout, "timeout", 5*time.Second, "")
	operands, err := parseFlags(flags, args)
	if err != nil {
		return o, err
	}

	var clientFlag string
	flags.Visit(func(f *flag.Flag) {
		if f.Name != "listen" && f.Name != "json" {
			clientFlag = f.Name
		}
	})
	if o.listen && clientFlag != "" {
		return o, fmt.Errorf("--%s is for the end that dials, not for --listen", clientFlag)
	}
	if !o.listen && len(operands) == 0 {
		return o, errors.New("give the host to ping, or --listen")
	}
	o.Address, err = addressOperand(operands)
	if err != nil {
		return o, err
	}
	return o, o.checkRanges()
}

func (o pingOptions) checkRanges() error {
	switch {
	case o.Size < 1 || o.Size > ping.MaxMessageSize:
		return fmt.Errorf("--size must be from 1 to %d", ping.MaxMessageSize)
	case o.BulkSize < 0 || o.BulkSize > ping.MaxMessageSize:
		return fmt.Errorf("--bulk-size must be from 0 to %d", ping.MaxMessageSize)
	case o.Count < 1 || o.Count > maxRoundTrips:
		return fmt.Errorf("--count must be from 1 to %d", maxRoundTrips)
	case o.Duration <= 0 || o.Timeout <= 0:
		return errors.New("--duration and --timeout must be more than 0")
	default:
		return nil
	}
}
