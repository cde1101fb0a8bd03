package main

import (
	"context"
	"flag"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
)

const doctorHelp = `Usage: rdmaloop doctor [--json] [--timeout D]

Lists the RDMA libraries, devices, drivers and their quirks, ports, addresses and
the locked-memory limit, says which provider programs get and why, and connects
to itself on each active port. On the embedded provider it also tries shared
memory. Each problem comes with the commands that fix it.
It changes nothing, and sends nothing to another machine. Run it as the user, and
in the container, that your program will run as and in.

  --json        print the report as JSON
  --timeout D   how long a connection to itself may take (10s)

Exit status:
  0  RDMA is usable (or the embedded provider is, and RDMALOOP_PROVIDER asks for it)
  1  it is not: programs will fail
  2  the command line is wrong
  3  there is no RDMA device, or only siw: programs fall back to the embedded provider, over TCP
`

type doctorOptions struct {
	json    bool
	timeout time.Duration
}

func doctorCommand(ctx context.Context, args []string, con console.Console) (status int) {
	o, err := parseDoctor(args)
	if err != nil {
		return printUsage(con, "doctor", doctorHelp, err)
	}
	report := examine(ctx, o.timeout, con)
	if ctx.Err() != nil {
		fmt.Fprintln(con.Err, "rdmaloop doctor:", context.Cause(ctx))
		return exitFailed
	}
	if o.json {
		return finishJSON(con, report, report.Verdict.exitStatus())
	}
	report.print(con.Out)
	return report.Verdict.exitStatus()
}

func parseDoctor(args []string) (doctorOptions, error) {
	var o doctorOptions
	flags := flag.NewFlagSet("doctor", flag.ContinueOnError)
	flags.BoolVar(&o.json, "json", false, "")
	flags.DurationVar(&o.timeout, "timeout", 10*time.Second, "")
	operands, err := parseFlags(flags, args)
	if err != nil {
		return o, err
	}
	if len(operands) > 0 {
		return o, fmt.Errorf("it takes no argument, but was given %q", operands)
	}
	if o.timeout <= 0 {
		return o, fmt.Errorf("--timeout must be more than 0, not %v", o.timeout)
	}
	return o, nil
}
