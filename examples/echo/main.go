// Echo is an RDMA echo server, and a client that checks and times it. The server is in server.go.
//
//	echo                                  # both sides in one process
//	echo -listen :7471                    # serve until interrupted
//	echo -dial HOST:7471 -conns 64 -count 10000 -size 64
//
// With -raw it adds nothing to the wire, so it can talk to any verbs program. With -inline its
// callbacks run on the goroutine that polls instead of on workers. The exit status is 0 only if
// every byte of every echo was right.
package main

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	maxSize = 64 << 20
	// maxEchoes limits the client's memory, since it keeps the time of every echo.
	maxEchoes = 100_000_000
)

type options struct {
	listen, dial string
	raw, inline  bool
	workload
}

func main() {
	var o options
	flag.StringVar(&o.listen, "listen", "", "serve at `host:port` until interrupted")
	flag.StringVar(&o.dial, "dial", "", "check and time the server at `host:port`")
	flag.BoolVar(&o.raw, "raw", false, "use the raw protocol, which any verbs program speaks")
	flag.BoolVar(&o.inline, "inline", false, "run callbacks on the reactor")
	flag.IntVar(&o.conns, "conns", 4, "connections to dial")
	flag.IntVar(&o.count, "count", 1000, "messages on each connection, one at a time")
	flag.IntVar(&o.size, "size", 1024, "`bytes` in a message, and the most that a raw server takes")
	flag.DurationVar(&o.timeout, "timeout", 10*time.Second, "give up on an echo after this long")
	flag.Parse()

	if err := o.validate(); err != nil {
		fmt.Fprintln(os.Stderr, "echo:", err)
		os.Exit(2)
	}
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "echo:", err)
		os.Exit(1)
	}
}

func (o options) validate() error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; see -h", flag.Arg(0))
	case o.listen != "" && o.dial != "":
		return errors.New("give -listen or -dial, or neither to run both sides")
	case o.conns < 1 || o.count < 1 || o.count > maxEchoes/o.conns:
		return fmt.Errorf("-conns and -count must be at least 1, and their product at most %d", maxEchoes)
	case o.size < 0 || o.size > maxSize:
		return fmt.Errorf("-size must be from 0 to %d", maxSize)
	case o.timeout <= 0:
		return errors.New("-timeout must be more than 0")
	default:
		return nil
	}
}

func run(o options) error {
	loopConfig := loop.Config{Inline: o.inline}
	if o.listen != "" {
		// The server has no OnClose, so only the log tells its operator why a connection failed.
		logger, err := zap.NewDevelopment(zap.IncreaseLevel(zap.WarnLevel), zap.AddStacktrace(zap.PanicLevel))
		if err != nil {
			return err
		}
		loopConfig.Logger = logger
	}
	l, err := loop.New(loopConfig)
	if err != nil {
		return err
	}
	defer l.Close()
	fmt.Printf("provider  %s (%s)\n", l.Provider().Name(), l.Provider().Reason())

	config := qpactor.Config{Raw: o.raw}
	if o.raw {
		// A raw message must fit in one receive buffer.
		config.RecvSize = o.size
	}
	switch {
	case o.listen != "":
		return serve(l, o.listen, config)
	case o.dial != "":
		return measure(l, o.dial, config, o.workload)
	default:
		return runBothSides(l, config, o.workload)
	}
}

// runBothSides starts a server on a free port of this host, and measures it.
func runBothSides(l *loop.Loop, config qpactor.Config, w workload) error {
	host, err := localAddr(l.Provider())
	if err != nil {
		return err
	}
	listener, err := qpactor.Listen(l, netip.AddrPortFrom(host, 0).String(), config, echo)
	if err != nil {
		return err
	}
	return measure(l, listener.Addr().String(), config, w)
}

// localAddr finds an address at which this host can reach itself. The embedded provider serves
// 127.0.0.1, but an RDMA device serves only the addresses of its own ports.
func localAddr(provider *verbs.Provider) (netip.Addr, error) {
	devices, err := provider.Devices()
	if err != nil {
		return netip.Addr{}, err
	}
	for _, device := range devices {
		if device.Info().Capabilities.Has(verbs.CapLoopbackAddress) {
			return netip.MustParseAddr("127.0.0.1"), nil
		}
		for i := range device.Info().Ports {
			port, err := device.Port(uint8(i + 1)) // Ports are numbered from 1.
			if err != nil {
				return netip.Addr{}, err
			}
			if port.State == verbs.PortActive && len(port.Addrs) > 0 {
				return port.Addrs[0], nil
			}
		}
	}
	return netip.Addr{}, errors.New("no RDMA port is up and has an IP address; " +
		"see `rdma link`, or set RDMALOOP_PROVIDER=soft")
}
