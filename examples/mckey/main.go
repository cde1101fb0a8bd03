// Mckey is a drop-in for librdmacm's mckey, and talks to it in either role.
//
//	mckey -m 239.1.2.3       # any number of receivers
//	mckey -m 239.1.2.3 -s    # then the sender
//
// Each side joins the group with -c QPs. After --delay the sender publishes -C datagrams of -S
// bytes from each QP, and a receiver waits for -C datagrams on each QP. Unlike the C tool, the
// sender waits until its datagrams have left. With --timeout, a receiver reports how many arrived
// instead of waiting for ever.
package main

import (
	"fmt"
	"math"
	"os"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/examples/internal/getopt"
)

type options struct {
	ctool.Load
	group, unmapped, bind       string
	sender, sendOnly, ignoreOwn bool
	space                       int
	delay                       time.Duration
}

func main() {
	o := options{space: int(cmevents.SpaceUDP), delay: 3 * time.Second}
	var set getopt.Set
	set.Text(&o.group, "m", "multicast_address", "the group")
	set.Text(&o.unmapped, "M", "unmapped_multicast_address", "the group as a GID; needs -b")
	set.Bool(&o.sender, "s", "be the sender")
	set.Text(&o.bind, "b", "bind_address", "the local address; by default that of the route to the group")
	set.IntAnyBase(&o.space, "p", "port_space", 0, math.MaxUint16, "0x111 for UDP (the default), or 0x2 for IPoIB")
	set.Bool(&o.sendOnly, "o", "join only to send")
	set.Bool(&o.ignoreOwn, "l", "do not hear a QP's own datagrams")
	set.Duration(&o.delay, "delay", "time",
		"how long the sender gives receivers and switches after joining (default 3s)")
	o.AddOptions(&set)
	ctool.Parse("mckey", &set, ctool.ExitUsage)
	switch {
	case o.unmapped != "" && o.bind == "":
		fmt.Println("unmapped multicast address requires binding to source address")
		os.Exit(ctool.ExitUsage)
	case o.unmapped != "":
		o.group = o.unmapped
	case o.group == "":
		fmt.Fprintln(os.Stderr, "mckey: -m or -M must name the group")
		fmt.Print(set.Usage("mckey"))
		os.Exit(ctool.ExitUsage)
	}
	err := run(o)
	os.Exit(ctool.Finish("mckey", err))
}
