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
// Requests, and values of up to 4 KiB, travel by SEND. A larger value lies in a
// region of its own, which the client READs under a lease. The lease ends with
// the client's next message or its connection, and a value that was overwritten
// or deleted is freed when its last lease ends.
//
// The server multicasts each change, and clients drop that key from their
// caches. So a cached value can be stale for as long as a datagram takes, or for
// about a second if datagrams are lost. On a device without multicast, such as
// kernel iWARP, both sides say so and clients do not cache.
//
// A key has at most 250 bytes, a value 1 MiB, and a server 256 clients. SIGINT
// or SIGTERM shuts either side down gracefully. Nobody is authenticated.
package main

import (
	"cmp"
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

func main() {
	log.SetFlags(0)
	log.SetPrefix("kv: ")
	flags := flag.NewFlagSet("kv", flag.ExitOnError)
	listen := flags.String("listen", "", "serve at this `host:port`")
	server := flags.String("dial", "", "run commands on the server at this `host:port`:\n"+
		"set KEY VALUE, load KEY FILE, get KEY, delete KEY, watch KEY, stats")
	capacity := flags.Int64("capacity", 64<<20, "the most `bytes` that the server stores")
	var group netip.Addr
	flags.TextVar(&group, "group", netip.MustParseAddr("239.74.71.1"), "the multicast `address` at which the server announces changes")
	_ = flags.Parse(os.Args[1:]) // It exits on an error.
	commands, err := splitCommands(flags.Args())
	if err == nil && ((*listen == "") == (*server == "") || (*server == "") != (len(commands) == 0)) {
		err = errors.New("give either -listen, or -dial and commands")
	}
	if err != nil {
		log.Print(err)
		flags.Usage()
		os.Exit(2)
	}

	l, err := loop.New(loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	if *listen != "" {
		err = serve(ctx, l, *listen, group, *capacity)
	} else {
		err = runClient(ctx, l, *server, commands)
	}
	stop()
	if err := cmp.Or(err, l.Close()); err != nil {
		log.Fatal(err)
	}
}

func runClient(ctx context.Context, l *loop.Loop, address string, commands [][]string) error {
	c, err := dial(ctx, l, address)
	if err != nil {
		return err
	}
	for _, words := range commands {
		if err := runCommand(ctx, c, words[0], words[1:]); err != nil {
			return fmt.Errorf("%s: %w", words[0], err)
		}
	}
	return nil
}
