// Echo is an RDMA echo server, and a client that checks and times it.
//
//	echo                                  # both sides in one process
//	echo -listen :7471                    # serve until interrupted
//	echo -dial HOST:7471 -conns 64 -count 10000 -size 64
//
// With -raw it adds nothing to the wire, and so talks to any verbs program.
// With -inline callbacks run on the reactor instead of on workers.
// The exit status is 0 only if every byte of every echo was right.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"os/signal"
	"syscall"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// echo is the whole server.
var echo = qpactor.Handler{
	OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		if err := c.Send(m.Data); err != nil {
			c.Abort(err)
		}
	},
}

type options struct {
	listen, dial string
	raw, inline  bool
	load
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
	flag.DurationVar(&o.timeout, "timeout", defaultTimeout, "give up on an echo after this long")
	flag.Parse()

	if err := o.check(); err != nil {
		fmt.Fprintln(os.Stderr, "echo:", err)
		os.Exit(2)
	}
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "echo:", err)
		os.Exit(1)
	}
}

func (o options) check() error {
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q; see -h", flag.Arg(0))
	case o.listen != "" && o.dial != "":
		return errors.New("give -listen or -dial, or neither to run both sides")
	default:
		return o.load.check()
	}
}

func run(o options) (err error) {
	loopConfig := loop.Config{Inline: o.inline}
	if o.listen != "" {
		// Only the log tells a server's operator why a connection failed.
		loopConfig.Logger, err = zap.NewDevelopment(zap.IncreaseLevel(zap.WarnLevel), zap.AddStacktrace(zap.PanicLevel))
		if err != nil {
			return err
		}
	}
	l, err := loop.New(loopConfig)
	if err != nil {
		return err
	}
	defer l.Close()
	fmt.Printf("provider  %s (%s)\n", l.Provider().Name(), l.Provider().Reason())

	config := qpactor.Config{Raw: o.raw}
	if o.raw {
		config.RecvSize = o.size
	}
	switch {
	case o.listen != "":
		return serve(l, o.listen, config)
	case o.dial != "":
		return o.measure(l, o.dial, config)
	}
	host, err := localAddr(l.Provider())
	if err != nil {
		return err
	}
	listener, err := qpactor.Listen(l, netip.AddrPortFrom(host, 0).String(), config, echo)
	if err != nil {
		return err
	}
	return o.measure(l, listener.Addr().String(), config)
}

func serve(l *loop.Loop, address string, config qpactor.Config) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	listener, err := qpactor.Listen(l, address, config, echo)
	if err != nil {
		return err
	}
	fmt.Println("listening", listener.Addr())
	select {
	case <-ctx.Done():
		return nil
	case <-listener.Done():
		return listener.Err()
	}
}

// localAddr finds an address at which this host reaches itself. RDMA devices do not serve 127.0.0.1.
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
			port, err := device.Port(uint8(i + 1))
			if err != nil {
				return netip.Addr{}, err
			}
			if port.State == verbs.PortActive && len(port.Addrs) > 0 {
				return port.Addrs[0], nil
			}
		}
	}
	return netip.Addr{}, errors.New("no RDMA port is up and has an IP address; see `rdma link`, or set RDMALOOP_PROVIDER=soft")
}
