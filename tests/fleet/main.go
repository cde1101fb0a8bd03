// Fleet is one host of a fleet in which only some have an RDMA device. It serves HTTP and rpc
// with fallback, and fails unless it reaches another such host over both without waiting for RDMA to give up.
// tests/interop/mixed-fleet.sh runs it in two guests.
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
	"github.com/rdmaloop/rdmaloop/rpc"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	httpPort, rpcPort, meetingPort = "7492", "7493", "7494"

	opWho rpc.Method = 1

	// limit allows for a starved guest, and is still less than the kernel takes to give up an unanswered RDMA dial.
	limit = 20 * time.Second
)

// patient keeps a dial's own timeout from standing in for the fallback.
var patient = qpactor.Config{HandshakeTimeout: time.Hour}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	log.SetFlags(0)
	self, peer := flag.String("self", "", "this host's `address`"), flag.String("peer", "", "the other host's `address`")
	tcpPort := flag.Uint("tcp-port", 0, "a second `port` for HTTP over TCP, which kernel iWARP needs")
	flag.Parse()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	l, embedded := must(loop.New(loop.Config{})), must(loop.New(loop.Config{Provider: verbs.Soft}))
	fmt.Println("provider:", l.Provider().Name())

	listening := rdmanet.ListenConfig{Loop: l, Fallback: &rdmanet.Fallback{Port: uint16(*tcpPort)}}
	web := must(listening.Listen(ctx, "tcp", ":"+httpPort))
	go func() {
		log.Fatal(http.Serve(web, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, *self) })))
	}()
	server := must(rpc.NewServer(rpc.ServerConfig{Fallback: embedded}))
	server.Handle(opWho, func(_ context.Context, call *rpc.Call) { _ = call.Reply([]byte(*self)) }) // The caller reports a failure.
	must(server.Listen(l, ":"+rpcPort))

	// The first random bytes of a guest that has just booted stop the process for a second, while its kernel gathers entropy.
	_ = rand.Text()
	meet := meeting(ctx, *peer)
	meet()
	reach("HTTP", *peer, func() (answer, way string) {
		dialer := rdmanet.Dialer{Loop: l, Config: patient, Fallback: &rdmanet.Fallback{Port: uint16(*tcpPort)}}
		client := http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}, Timeout: time.Minute}
		response, err := client.Get("http://" + net.JoinHostPort(*peer, httpPort))
		if err != nil {
			log.Fatal(err)
		}
		defer response.Body.Close()
		return string(must(io.ReadAll(response.Body))), fmt.Sprintf("%+v", dialer.Fallback.Stats())
	})
	reach("rpc", *peer, func() (answer, way string) {
		client := must(rpc.NewClient(l, rpc.ClientConfig{Conn: patient, Fallback: embedded}, net.JoinHostPort(*peer, rpcPort)))
		reply := must(client.Call(ctx, opWho, nil))
		through, _ := client.Peer()
		return string(reply), fmt.Sprintf("%s, fallback %v", through.Provider, through.Fallback)
	})
	meet()
}

func reach(protocol, peer string, ask func() (answer, way string)) {
	start := time.Now()
	answer, way := ask()
	took := time.Since(start)
	fmt.Printf("%s went by %s, in %v\n", protocol, way, took.Round(time.Millisecond))
	if answer != peer {
		log.Fatalf("%s: %q answered in place of %s", protocol, answer, peer)
	}
	if took >= limit {
		log.Fatalf("%s: that is not within %v", protocol, limit)
	}
}

// meeting returns a func that waits until the peer has called its own as often.
func meeting(ctx context.Context, peer string) func() {
	ln := must(net.Listen("tcp", ":"+meetingPort))
	address := net.JoinHostPort(peer, meetingPort)
	out, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	for ; err != nil && ctx.Err() == nil; out, err = new(net.Dialer).DialContext(ctx, "tcp", address) {
		time.Sleep(50 * time.Millisecond)
	}
	must(out, err)
	in := must(ln.Accept())
	return func() {
		must(out.Write([]byte{0}))
		must(in.Read([]byte{0}))
	}
}
