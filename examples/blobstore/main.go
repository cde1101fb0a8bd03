// Blobstore keeps blocks in its own mapped memory, and serves them with package rpc.
//
//	go run ./examples/blobstore
//	go run ./examples/blobstore -listen :7471 &
//	go run ./examples/blobstore -dial 127.0.0.1:7471 -size 1048576 -for 10s -rails 2
//
// A block has from 4 KiB to 16 MiB. One of up to 16 KiB travels in the message, which the server
// gathers straight from the store. For a larger one the client offers its own memory, for that call
// alone, and the server READs from it or WRITEs to it. One call can get many blocks, and scatter
// them over the client's memory.
//
// A server with no host in its address listens on all devices. With -rails, the client stripes its
// blocks over several of them, and goes on when one fails.
//
// The client puts and gets blocks, and checks every byte. If the server restarts, the client puts
// the lost blocks again. It exits with 0 only if no byte was wrong and it was connected at the end.
//
// Start reading at protocol.go, and go on to server.go and client.go.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
)

type options struct {
	listen, dial        string
	capacity, blockSize int
	rails               int
	duration            time.Duration
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("blobstore: ")
	var o options
	flags := flag.NewFlagSet("blobstore", flag.ExitOnError)
	flags.StringVar(&o.listen, "listen", "", "serve at this `host:port` until interrupted")
	flags.StringVar(&o.dial, "dial", "", "check the server at this `host:port`")
	flags.IntVar(&o.capacity, "capacity", 256<<20, "the `bytes` that the server maps and registers")
	flags.IntVar(&o.blockSize, "size", 64<<10, "`bytes` in a block, from 4096 to 16777216")
	flags.IntVar(&o.rails, "rails", 1, "the client uses up to this `number` of pairs of devices, from 1 to 16")
	flags.DurationVar(&o.duration, "for", time.Second, "how long the client runs")
	_ = flags.Parse(os.Args[1:]) // Parse exits on an error.
	if !o.valid() || flags.NArg() > 0 {
		log.Print("give at most one of -listen and -dial, and numbers within their ranges")
		flags.Usage()
		os.Exit(2)
	}
	if err := run(o); err != nil {
		log.Fatal(err)
	}
}

func (o options) valid() bool {
	if o.listen != "" && o.dial != "" {
		return false
	}
	validRails := o.rails >= 1 && o.rails <= rpc.MaxRails
	return validBlockSize(o.blockSize) && o.capacity >= minBlockSize && o.duration > 0 && validRails
}

func run(o options) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	switch {
	case o.dial != "":
		err = check(ctx, l, o.dial, o)
	case o.listen != "":
		err = runServer(ctx, l, o)
	default:
		err = runBothSides(ctx, l, o)
	}
	stop()
	closeErr := l.Close()
	if err != nil {
		return err
	}
	return closeErr
}

// runServer serves until ctx ends or the listener fails.
func runServer(ctx context.Context, l *loop.Loop, o options) error {
	s, err := startServer(l, o.listen, o.capacity)
	if err != nil {
		return err
	}
	select {
	case <-ctx.Done():
	case <-s.listener.Done():
	}
	listenErr := s.listener.Err()
	return errors.Join(listenErr, s.shutdown())
}

// runBothSides starts a server on a free port, and checks it.
func runBothSides(ctx context.Context, l *loop.Loop, o options) error {
	// The store needs room for each block twice, since a new block is stored before the old is
	// freed.
	needed := 2 * blockCount * (o.blockSize + minBlockSize)
	s, err := startServer(l, ":0", min(o.capacity, needed))
	if err != nil {
		return err
	}
	checkErr := check(ctx, l, s.listener.Addr().String(), o)
	return errors.Join(checkErr, s.shutdown())
}
