package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/selftest"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const selftestHelp = `Usage: rdmaloop selftest [OPTIONS]              on each active port of this host
       rdmaloop selftest --listen [ADDRESS]     or between two hosts: at one end
       rdmaloop selftest [OPTIONS] HOST[:PORT]  and at the other

Checks every kind of operation, and compares every byte. The checks are connect,
reject, messages, bursts, immediate, read, write, atomics, datagrams, multicast,
connections and teardown. What a device lacks is skipped. The port is ` + defaultPort + `
unless given.

  --listen          serve until interrupted, on every device or at ADDRESS
  --from ADDRESS    use only the port that has this IP address
  --connections N   how many to hold at once (200)
  --skip A,B        leave out these checks
  --timeout D       how long one check may take (20s)
  --json            print one JSON report, fit for a bug report

Exit status:
  0  no check failed
  1  one did, or none could run
  2  the command line is wrong
  3  none failed, but there is no RDMA device: the embedded provider was checked
`

type selftestOptions struct {
	// Config has an empty Address if this host is to be checked against itself.
	selftest.Config
	listen, json bool
}

func selftestCommand(ctx context.Context, args []string, con console.Console) (status int) {
	o, err := parseSelftest(args)
	if err != nil {
		return printUsage(con, "selftest", selftestHelp, err)
	}
	con.JSON = o.json
	if o.listen {
		s := &server{command: "selftest", console: con}
		return s.run(ctx, loop.Config{}, func(l *loop.Loop) (*qpactor.Listener, error) {
			return selftest.Listen(l, o.Address)
		})
	}

	report := runSelftests(ctx, o.Config, con)
	if o.json {
		report.describeMachine(ctx, o.Timeout, con)
		return finishJSON(con, report, report.Verdict.exitStatus())
	}
	report.printSummary(con)
	return report.Verdict.exitStatus()
}

func parseSelftest(args []string) (selftestOptions, error) {
	var o selftestOptions
	flags := flag.NewFlagSet("selftest", flag.ContinueOnError)
	flags.BoolVar(&o.listen, "listen", false, "")
	flags.BoolVar(&o.json, "json", false, "")
	flags.TextVar(&o.From, "from", netip.Addr{}, "")
	flags.IntVar(&o.Connections, "connections", 200, "")
	flags.DurationVar(&o.Timeout, "timeout", 20*time.Second, "")
	flags.Func("skip", "", o.addSkipped)
	operands, err := parseFlags(flags, args)
	if err != nil {
		return o, err
	}

	if o.listen && flags.NFlag() > 1 {
		return o, errors.New("the other options are for the end that dials, not for --listen")
	}
	if o.listen || len(operands) > 0 {
		o.Address, err = addressOperand(operands)
		if err != nil {
			return o, err
		}
	}
	if o.Connections < 1 || o.Connections > selftest.MaxConnections {
		return o, fmt.Errorf("--connections must be from 1 to %d", selftest.MaxConnections)
	}
	if o.Timeout < time.Second {
		return o, errors.New("--timeout must be at least 1s")
	}
	return o, nil
}

// addSkipped takes the value of --skip.
func (o *selftestOptions) addSkipped(names string) error {
	optional := selftest.Optional()
	for name := range strings.SplitSeq(names, ",") {
		if !slices.Contains(optional, name) {
			return fmt.Errorf("the checks that can be skipped are %s", strings.Join(optional, ", "))
		}
		o.Skip = append(o.Skip, name)
	}
	return nil
}
