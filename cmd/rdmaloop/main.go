// Command rdmaloop checks whether RDMA works. Its doctor command examines this machine, ping times
// a connection between two machines, and selftest tries every kind of operation. Run it with --help
// for the details.
//
// The files doctor.go, ping.go and selftest.go each hold one command's options and exit status. The
// doctor's work is in the files doctor_*.go, and the work of ping and selftest is in the packages
// internal/ping and internal/selftest. Both of those dial through internal/session, and serve
// through listen.go. All three commands print through internal/console.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
)

// The exit statuses.
const (
	exitOK           = 0
	exitFailed       = 1
	exitUsage        = 2
	exitEmbeddedOnly = 3
)

const usage = `Usage: rdmaloop COMMAND [OPTIONS]

  doctor                    check whether RDMA works here, and say how to fix it
  ping --listen [ADDRESS]   answer pings
  ping HOST[:PORT]          time a connection, its latency and its throughput
  selftest [HOST[:PORT]]    check every kind of operation, here or against HOST
  selftest --listen         serve the selftest of another host

"rdmaloop COMMAND --help" has the options. RDMALOOP_PROVIDER (auto, rdmacore or
soft) picks the RDMA stack, as it does for every program that uses rdmaloop.
`

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	// Catch only the first signal, so that a second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, os.Args[1:], console.Standard()))
}

func run(ctx context.Context, args []string, con console.Console) (status int) {
	if len(args) == 0 {
		fmt.Fprint(con.Err, usage)
		return exitUsage
	}
	command, args := args[0], args[1:]
	switch command {
	case "doctor":
		return doctorCommand(ctx, args, con)
	case "ping":
		return pingCommand(ctx, args, con)
	case "selftest":
		return selftestCommand(ctx, args, con)
	case "help", "-h", "-help", "--help":
		if command == "help" && len(args) > 0 {
			return run(ctx, []string{args[0], "--help"}, con)
		}
		fmt.Fprint(con.Out, usage)
		return exitOK
	default:
		fmt.Fprintf(con.Err, "rdmaloop: there is no command %q\n\n%s", command, usage)
		return exitUsage
	}
}

// verdict is the conclusion of doctor or selftest, as it stands in their JSON reports.
type verdict string

const (
	// The doctor finds RDMA usable or unusable.
	usable   verdict = "usable"
	unusable verdict = "unusable"
	// A selftest has passed or failed.
	passed verdict = "passed"
	failed verdict = "failed"
	// Either command may find that nothing failed, but that programs get no RDMA device.
	embeddedOnly verdict = "embedded-only"
)

func (v verdict) exitStatus() int {
	switch v {
	case usable, passed:
		return exitOK
	case embeddedOnly:
		return exitEmbeddedOnly
	default:
		return exitFailed
	}
}

// finishJSON prints a command's report. It returns status, or exitFailed if it could not print.
func finishJSON(con console.Console, report any, status int) int {
	if err := con.PrintReport(report); err != nil {
		fmt.Fprintln(con.Err, "rdmaloop: write the report:", err)
		return exitFailed
	}
	return status
}
