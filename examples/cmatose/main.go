// Cmatose is a drop-in for librdmacm's ucmatose, and talks to it in either role.
//
//	cmatose -c 100               # the server
//	cmatose -c 100 -s HOST       # the client
//
// Once all -c connections are up, the server sends -C messages of -S bytes on each, the client
// sends as many back, and the server disconnects. Both sides need the same -c and -C. Unlike the C
// tool, cmatose checks every completion, and gives up on a peer that has been silent for --timeout.
package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/examples/internal/getopt"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

type options struct {
	ctool.Addressing
	ctool.Load
	port string
	// ackExponent is the value of -a, or -1 to use the library's default.
	ackExponent int
	migrate     bool
}

func main() {
	var o options
	ctool.Parse("cmatose", o.flags(), ctool.ExitUsage)
	err := run(o)
	os.Exit(ctool.Finish("cmatose", err))
}

// flags sets the defaults, and returns the options that change them.
func (o *options) flags() *getopt.Set {
	o.port = "7471"
	o.ackExponent = -1
	o.Timeout = 10 * time.Second
	var set getopt.Set
	o.Addressing.AddOptions(&set)
	set.Text(&o.port, "p", "port", "a number or a service name (default 7471); with 0 the server picks one")
	set.Func("P", "port_space", "tcp", checkPortSpace)
	set.IntAnyBase(&o.ackExponent, "a", "ack_timeout", 0, 31,
		"wait 4.096 µs times 2 to this power for an acknowledgement")
	set.Bool(&o.migrate, "m", "migrate the ids to a new event channel after the transfer")
	o.Load.AddOptions(&set)
	return &set
}

func checkPortSpace(name string) error {
	name = strings.ToLower(name)
	switch {
	case strings.HasPrefix(name, "ib"):
		return ctool.ErrNativeIB
	case !strings.HasPrefix(name, "tcp"):
		fmt.Fprintln(os.Stderr, "Warning: unknown port space format")
	}
	return nil
}

func (o *options) config() qpactor.Config {
	config := qpactor.Config{
		Raw:        true,
		TOS:        uint8(o.TOS),
		RetryCount: 5,
		// The C tool sends all its messages at once, and does not retry one that finds no receive
		// posted. There must therefore be a receive for each of them.
		RecvDepth:      max(o.Messages(), 1),
		RecvSize:       max(o.Size, 1),
		MaxMessageSize: max(o.Size, 1),
		// No single handshake has a time limit. --timeout watches the progress of all of them.
		HandshakeTimeout: -1,
	}
	switch {
	case o.ackExponent == 0:
		config.ACKTimeout = -1 // As in the C tool, -a 0 means to wait for ever.
	case o.ackExponent > 0:
		config.ACKTimeout = 4096 * time.Nanosecond << o.ackExponent
	}
	return config
}
