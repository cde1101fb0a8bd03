// Rping plays ping-pong by RDMA READ and WRITE, and talks to librdmacm's rping in either role.
//
//	rping -s -v                      # the server
//	rping -c -a HOST -C 10 -vV       # the client
//
// Each ping is called a round. The client describes a region of its memory, and the server READs
// the text in it. The client then describes a second region, and the server WRITEs the text back
// there.
package main

import (
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/examples/internal/getopt"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The exit statuses.
const (
	exitUsage  = int(syscall.EINVAL)
	exitFailed = 255
)

type options struct {
	server, client, persistent, verbose, validate bool
	host, from                                    string
	port, size, count                             int
	timeout                                       time.Duration
}

func main() {
	o := options{port: 7174, size: 64, timeout: 10 * time.Second}
	var set getopt.Set
	set.Bool(&o.server, "s", "be the server")
	set.Bool(&o.client, "c", "be the client")
	set.Text(&o.host, "a", "address", "the server's address")
	set.Text(&o.from, "I", "address", "the address that the client connects from")
	set.Int(&o.port, "p", "port", 0, math.MaxUint16, "the server's port (default 7174); with 0 it picks one")
	set.Int(&o.size, "S", "size", minPingSize, maxPingSize, "bytes in a ping (default 64)")
	set.Int(&o.count, "C", "count", 0, math.MaxInt32, "how many pings (default 0, which is no end)")
	set.Bool(&o.verbose, "v", "print each ping")
	set.Bool(&o.validate, "V", "check each ping that comes back")
	set.Bool(&o.persistent, "P", "serve any number of clients, until interrupted")
	set.Duration(&o.timeout, "timeout", "time",
		"give up on a peer that is silent for this long; 0 is never (default 10s)")
	ctool.Parse("rping", &set, exitUsage)
	if o.server == o.client || (o.client && o.host == "") {
		fmt.Fprintln(os.Stderr, "rping: give -s, or -c and -a")
		fmt.Print(set.Usage("rping"))
		os.Exit(exitUsage)
	}
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "rping:", err)
		os.Exit(exitFailed)
	}
}

func run(o options) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()
	if o.server {
		return runServer(l, o)
	}
	return runClient(l, o)
}

func (o options) address() string { return net.JoinHostPort(o.host, strconv.Itoa(o.port)) }

// config returns the settings that the server and the client share.
func (o options) config() qpactor.Config {
	config := qpactor.Config{
		Raw:              true,
		RecvSize:         messageSize,
		ReadDepth:        1,
		HandshakeTimeout: o.timeout,
		IdleTimeout:      o.timeout,
	}
	if o.timeout == 0 {
		// A HandshakeTimeout of zero would mean the library's default. A negative value means no
		// limit.
		config.HandshakeTimeout = -1
	}
	return config
}
