// Tutorial is the job queue that docs/tutorial.md builds on package rpc.
//
//	tutorial serve HOST:PORT     serve until SIGINT or SIGTERM
//	tutorial put HOST:PORT JOB   add a job
//	tutorial take HOST:PORT      wait for a job, and print it
//
// The jobs are kept in memory, and nobody is authenticated.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
)

const (
	queueCapacity = 1000
	callTimeout   = 5 * time.Second
	// shutdownTimeout is longer than callTimeout, so that a waiting call ends by its own deadline.
	shutdownTimeout = 10 * time.Second
)

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()

	switch {
	case len(args) == 2 && args[0] == "serve":
		return serve(l, args[1])
	case len(args) == 3 && args[0] == "put":
		return request(l, args[1], methodPut, []byte(args[2]))
	case len(args) == 2 && args[0] == "take":
		return request(l, args[1], methodTake, nil)
	default:
		return errors.New("usage: tutorial serve HOST:PORT | put HOST:PORT JOB | take HOST:PORT")
	}
}

// serve runs the queue at address until the process is told to stop.
func serve(l *loop.Loop, address string) error {
	stopped, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	server, err := newServer(queueCapacity)
	if err != nil {
		return err
	}
	listener, err := server.Listen(l, address)
	if err != nil {
		return err
	}
	log.Println("listening on", listener.Addr())
	<-stopped.Done()

	ctx, cancel := context.WithTimeout(context.Background(), shutdownTimeout)
	defer cancel()
	return server.Shutdown(ctx)
}

// request makes one call to the server at address, and prints the reply.
func request(l *loop.Loop, address string, method rpc.Method, body []byte) error {
	client, err := rpc.NewClient(l, rpc.ClientConfig{}, address)
	if err != nil {
		return err
	}
	defer client.Close()

	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	reply, err := client.Call(ctx, method, body)
	if err != nil {
		return err
	}
	if len(reply) > 0 {
		fmt.Printf("%s\n", reply)
	}
	return nil
}
