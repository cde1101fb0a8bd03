// Kv is a key-value server and its client. It shows SEND, READ and multicast working together.
//
//	go run ./examples/kv -listen 127.0.0.1:7471 &
//	go run ./examples/kv -dial 127.0.0.1:7471 watch colour &
//	go run ./examples/kv -dial 127.0.0.1:7471 set colour red load big go.sum get big stats
//
// On an RDMA device, use that device's own address. The client runs its commands in order:
//
//	set KEY VALUE   store a value
//	load KEY FILE   store a file's bytes
//	get KEY         print the value, or a large one's hash, and how it came
//	delete KEY      remove it
//	watch KEY       get it ten times a second, and print what changes
//	stats           print the server's figures
//
// Requests travel by SEND, and so do replies with values of up to 4 KiB. A larger value lies in a
// region of its own, which the client READs under a lease: the server's promise to keep that
// region. The lease ends with the client's next message, or with its connection. A value that was
// overwritten or deleted is freed when its last lease ends.
//
// The server multicasts a notice of each change, and clients drop that key from their caches.
// A cached value can therefore be stale for as long as a datagram takes, or for about a second if
// datagrams are lost. On a device without multicast, such as kernel iWARP, both sides say so and
// clients do not cache.
//
// A key has at most 250 bytes, a value has at most 1 MiB, and a server takes 256 clients. SIGINT or
// SIGTERM shuts either side down gracefully. Nobody is authenticated.
//
// Start reading at wire.go, which has the messages, and go on to server.go and client.go.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/netip"
	"os"
	"os/signal"
	"syscall"

	"github.com/rdmaloop/rdmaloop/loop"
)

type options struct {
	listen, dial string
	capacity     int64
	group        netip.Addr
	commands     []command
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("kv: ")
	var o options
	flags := flag.NewFlagSet("kv", flag.ExitOnError)
	flags.StringVar(&o.listen, "listen", "", "serve at this `host:port`")
	flags.StringVar(&o.dial, "dial", "", "run commands on the server at this `host:port`:\n"+
		"set KEY VALUE, load KEY FILE, get KEY, delete KEY, watch KEY, stats")
	flags.Int64Var(&o.capacity, "capacity", 64<<20, "the most `bytes` that the server stores")
	flags.TextVar(&o.group, "group", netip.MustParseAddr("239.74.71.1"),
		"the multicast `address` at which the server announces changes")
	_ = flags.Parse(os.Args[1:]) // Parse exits on an error.
	if err := o.setCommands(flags.Args()); err != nil {
		log.Print(err)
		flags.Usage()
		os.Exit(2)
	}
	if err := run(o); err != nil {
		log.Fatal(err)
	}
}

// setCommands parses the words that follow the flags, and checks that they go with the flags.
func (o *options) setCommands(words []string) error {
	commands, err := parseCommands(words)
	if err != nil {
		return err
	}
	isServer := o.listen != "" && o.dial == "" && len(commands) == 0
	isClient := o.listen == "" && o.dial != "" && len(commands) > 0
	if !isServer && !isClient {
		return errors.New("give either -listen, or -dial and commands")
	}
	o.commands = commands
	return nil
}

func run(o options) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	if o.listen != "" {
		err = serve(ctx, l, o.listen, o.group, o.capacity)
	} else {
		err = runClient(ctx, l, o.dial, o.commands)
	}
	stop()
	closeErr := l.Close()
	if err != nil {
		return err
	}
	return closeErr
}

func runClient(ctx context.Context, l *loop.Loop, address string, commands []command) error {
	c, err := dial(ctx, l, address)
	if err != nil {
		return err
	}
	for _, cmd := range commands {
		if err := cmd.run(ctx, c); err != nil {
			return fmt.Errorf("%s: %w", cmd.name, err)
		}
	}
	return nil
}
