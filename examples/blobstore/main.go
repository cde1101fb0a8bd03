// Blobstore keeps blocks in its own mapped memory, and serves them with package rpc.
//
//	go run ./examples/blobstore
//	go run ./examples/blobstore -listen :7471 &
//	go run ./examples/blobstore -dial 127.0.0.1:7471 -size 1048576 -for 10s
//
// A block has 4 KiB to 16 MiB. Up to 16 KiB it travels in the message, gathered straight
// from the store. A larger one is READ from, or WRITTEN to, memory that the client
// offers for that call alone. Getting many blocks scatters them in one call.
//
// The client puts and gets, checks every byte, and rides out a restart of the server by putting
// again what was lost. It exits with 0 only if no byte was wrong and it ended connected.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// patience bounds a shutdown, and the last round of a client.
const patience = 10 * time.Second

func main() {
	log.SetFlags(0)
	log.SetPrefix("blobstore: ")
	flags := flag.NewFlagSet("blobstore", flag.ExitOnError)
	listen := flags.String("listen", "", "serve at this `host:port` until interrupted")
	dial := flags.String("dial", "", "check the server at this `host:port`")
	capacity := flags.Int("capacity", 256<<20, "the `bytes` that the server maps and registers")
	size := flags.Int("size", 64<<10, "`bytes` in a block, from 4096 to 16777216")
	length := flags.Duration("for", time.Second, "how long the client runs")
	_ = flags.Parse(os.Args[1:]) // It exits on an error.
	if *listen != "" && *dial != "" || flags.NArg() > 0 || *size < smallestBlock || *size > largestBlock || *length <= 0 || *capacity < smallestBlock {
		log.Print("give at most one of -listen and -dial, and numbers within their ranges")
		flags.Usage()
		os.Exit(2)
	}

	l, err := loop.New(loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	switch {
	case *dial != "":
		err = check(ctx, l, *dial, *size, *length)
	case *listen != "":
		err = serve(l, *listen, *capacity, func(ln *qpactor.Listener) error {
			select {
			case <-ctx.Done():
			case <-ln.Done():
			}
			return ln.Err()
		})
	default:
		// A block that is replaced needs room beside the old one.
		room := min(*capacity, 2*blocks*(*size+smallestBlock))
		err = serve(l, ":0", room, func(ln *qpactor.Listener) error { return check(ctx, l, ln.Addr().String(), *size, *length) })
	}
	stop()
	if err := cmp.Or(err, l.Close()); err != nil {
		log.Fatal(err)
	}
}

// serve runs a store for as long as meanwhile does.
func serve(l *loop.Loop, address string, capacity int, meanwhile func(*qpactor.Listener) error) error {
	memory, err := mapMemory(l, capacity)
	if err != nil {
		return fmt.Errorf("%w; or lower -capacity", err)
	}
	server, err := rpc.NewServer(rpc.ServerConfig{})
	if err != nil {
		return errors.Join(err, memory.Close())
	}
	newStore(memory).handle(server)
	ln, err := server.Listen(l, address)
	if err != nil {
		return errors.Join(err, memory.Close())
	}
	fmt.Println("listening on", ln.Addr())
	err = meanwhile(ln)

	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if stuck := server.Shutdown(ctx); stuck != nil {
		// Handlers may still use the memory, so it must stay mapped.
		return errors.Join(err, stuck)
	}
	return errors.Join(err, memory.Close())
}
