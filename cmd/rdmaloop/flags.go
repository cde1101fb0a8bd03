package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
)

const defaultPort = "7471"

// parseFlags parses args and returns the operands. Unlike flags.Parse, it also takes the options
// that follow an operand.
func parseFlags(flags *flag.FlagSet, args []string) (operands []string, err error) {
	flags.SetOutput(io.Discard)
	for {
		if err := flags.Parse(args); err != nil {
			return nil, err
		}
		if flags.NArg() == 0 {
			return operands, nil
		}
		operands = append(operands, flags.Arg(0))
		args = flags.Args()[1:]
	}
}

// addressOperand returns the one address among the operands, with its port. With no operand it
// returns the default port of every local address.
func addressOperand(operands []string) (string, error) {
	switch len(operands) {
	case 0:
		return withPort(""), nil
	case 1:
		return withPort(operands[0]), nil
	default:
		return "", fmt.Errorf("give one address, not %q", operands)
	}
}

// withPort adds the default port to an address that has none.
func withPort(address string) string {
	if _, _, err := net.SplitHostPort(address); err == nil {
		return address
	}
	return net.JoinHostPort(strings.Trim(address, "[]"), defaultPort)
}

// printUsage answers a command line that failed to parse with err. It prints the help if that was
// asked for, and otherwise says what is wrong.
func printUsage(con console.Console, command, help string, err error) (status int) {
	if errors.Is(err, flag.ErrHelp) {
		fmt.Fprint(con.Out, help)
		return exitOK
	}
	fmt.Fprintf(con.Err, "rdmaloop %s: %v\nSee \"rdmaloop %[1]s --help\".\n", command, err)
	return exitUsage
}
