// Udaddy is a drop-in for librdmacm's udaddy, and talks to it in either role.
//
//	udaddy -c 20             # the server
//	udaddy -c 20 -s HOST     # the client
//
// The client finds -c of the server's UD QPs and sends -C datagrams of -S bytes to each, and the
// server sends as many back. Both sides need the same -c and -C. The C tool waits for ever for a
// lost datagram, but this program gives up after --timeout and reports how many arrived.
package main

import (
	"fmt"
	"math"
	"os"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/examples/internal/getopt"
)

type options struct {
	ctool.Addressing
	ctool.Load
	port  string
	space int
}

func main() {
	o := options{port: "7174", space: int(cmevents.SpaceUDP)}
	o.Timeout = 10 * time.Second
	var set getopt.Set
	o.Addressing.AddOptions(&set)
	set.IntAnyBase(&o.space, "p", "port_space", 0, math.MaxUint16, "0x111 for UDP (the default), or 0x2 for IPoIB")
	set.Func("P", "port_space", "udp or ipoib", o.setSpace)
	set.Text(&o.port, "port", "port", "the C tool's is always 7174, the default; with 0 the server picks one")
	o.Load.AddOptions(&set)
	ctool.Parse("udaddy", &set, ctool.ExitUsage)
	err := run(o)
	os.Exit(ctool.Finish("udaddy", err))
}

func (o *options) setSpace(name string) error {
	name = strings.ToLower(name)
	switch {
	case strings.HasPrefix(name, "ipoib"):
		o.space = int(cmevents.SpaceIPoIB)
	case strings.HasPrefix(name, "udp"):
		o.space = int(cmevents.SpaceUDP)
	default:
		fmt.Fprintln(os.Stderr, "Warning: unknown port space format")
	}
	return nil
}
