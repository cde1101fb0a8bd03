// Command rdmaloop checks whether RDMA works on this machine (doctor) and
// between two machines (ping), and tries every kind of operation (selftest). Run it with --help for the details.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
)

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
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	os.Exit(run(ctx, os.Args[1:], console{out: os.Stdout, err: os.Stderr, live: isTerminal(os.Stderr)}))
}

func run(ctx context.Context, args []string, con console) (status int) {
	if len(args) == 0 {
		fmt.Fprint(con.err, usage)
		return exitUsage
	}
	switch args[0] {
	case "doctor":
		return doctorCommand(ctx, args[1:], con)
	case "ping":
		return pingCommand(ctx, args[1:], con)
	case "selftest":
		return selftestCommand(ctx, args[1:], con)
	case "help", "-h", "-help", "--help":
		if len(args) > 1 && args[0] == "help" {
			return run(ctx, []string{args[1], "--help"}, con)
		}
		fmt.Fprint(con.out, usage)
		return exitOK
	}
	fmt.Fprintf(con.err, "rdmaloop: there is no command %q\n\n%s", args[0], usage)
	return exitUsage
}

// parse is flags.Parse that also takes options after operands.
func parse(flags *flag.FlagSet, args []string) (operands []string, err error) {
	flags.SetOutput(io.Discard)
	for {
		if err := flags.Parse(args); err != nil || flags.NArg() == 0 {
			return operands, err
		}
		operands, args = append(operands, flags.Arg(0)), flags.Args()[1:]
	}
}

// refuse answers a command line that asks for help, or needs it.
func (con console) refuse(command, help string, err error) (status int) {
	if errors.Is(err, flag.ErrHelp) {
		fmt.Fprint(con.out, help)
		return exitOK
	}
	fmt.Fprintf(con.err, "rdmaloop %s: %v\nSee \"rdmaloop %[1]s --help\".\n", command, err)
	return exitUsage
}

func newEncoder(w io.Writer) *json.Encoder {
	encoder := json.NewEncoder(w)
	encoder.SetEscapeHTML(false)
	return encoder
}

// finishJSON prints a report, and returns status unless that fails.
func finishJSON[T any](con console, report T, status int) int {
	encoder := newEncoder(con.out)
	encoder.SetIndent("", "  ")
	if err := encoder.Encode(report); err != nil {
		fmt.Fprintln(con.err, "rdmaloop: write the report:", err)
		return exitFailed
	}
	return status
}

// causeIn drops the remedy that the library's errors give after a semicolon.
func causeIn(err error) string {
	cause, _, _ := strings.Cut(err.Error(), "; ")
	return cause
}
