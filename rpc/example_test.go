package rpc_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func Example() {
	const opShout rpc.Method = 1
	l, err := loop.New(loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()

	server, err := rpc.NewServer(rpc.ServerConfig{})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	server.Handle(opShout, func(_ context.Context, call *rpc.Call) {
		_ = call.Reply(bytes.ToUpper(call.Body)) // It fails only if the caller has gone.
	})
	ln, err := server.Listen(l, ":0")
	if err != nil {
		log.Fatal(err)
	}

	client, err := rpc.NewClient(l, rpc.ClientConfig{}, ln.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	reply, err := client.Call(ctx, opShout, []byte("hello"))
	fmt.Println(string(reply), err)
	// Output: HELLO <nil>
}
