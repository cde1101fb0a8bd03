package main

import (
	"bytes"
	"context"
	"log"

	"github.com/rdmaloop/rdmaloop/rpc"
)

// The methods of the service.
const (
	methodPut rpc.Method = iota + 1
	methodTake
)

// errEmptyJob is the service's own failure. A client finds it with errors.Is.
var errEmptyJob = &rpc.StatusError{Code: 1, Message: "a job must not be empty"}

// queue holds the jobs that no worker has taken yet.
type queue chan []byte

// newServer returns a server for a queue that holds up to capacity jobs.
func newServer(capacity int) (*rpc.Server, error) {
	server, err := rpc.NewServer(rpc.ServerConfig{})
	if err != nil {
		return nil, err
	}
	jobs := make(queue, capacity)
	server.Handle(methodPut, jobs.put)
	server.Handle(methodTake, jobs.take)
	return server, nil
}

// put adds the request's body to the queue, and waits while the queue is full.
func (q queue) put(ctx context.Context, call *rpc.Call) {
	if len(call.Body) == 0 {
		_ = call.Fail(errEmptyJob)
		return
	}
	job := bytes.Clone(call.Body) // Body is only lent to the handler.
	select {
	case q <- job:
		_ = call.Reply(nil)
	case <-ctx.Done():
	}
}

// take answers with the oldest job, and waits while the queue is empty.
func (q queue) take(ctx context.Context, call *rpc.Call) {
	select {
	case job := <-q:
		if err := call.Reply(job); err != nil {
			log.Printf("lost the job %q: %v", job, err)
		}
	case <-ctx.Done():
	}
}
