// Command fleet is one host of a fleet in which only some hosts have an RDMA device. It serves HTTP
// and rpc with fallback, and calls another such host over both. It fails unless both calls succeed
// without waiting for RDMA to give up. tests/interop/mixed-fleet.sh runs it in two guests.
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
	httpPort    = "7492"
	rpcPort     = "7493"
	barrierPort = "7494"

	// opWho asks a host for its address.
	opWho rpc.Method = 1

	// limit is how long a call may take. It allows for a starved guest, and is still less than the
	// kernel takes to give up an unanswered RDMA dial.
	limit = 20 * time.Second
)

// noDialTimeout keeps a dial's own timeout from hiding a fallback that does not work.
var noDialTimeout = qpactor.Config{HandshakeTimeout: time.Hour}

// host is this process's side of the test.
type host struct {
	self, peer string
	tcpPort    uint16
	// loop is on the machine's default provider, and embedded is the loop that rpc falls back to.
	loop, embedded *loop.Loop
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	log.SetFlags(0)
	self := flag.String("self", "", "this host's `address`")
	peer := flag.String("peer", "", "the other host's `address`")
	tcpPort := flag.Uint("tcp-port", 0, "a second `port` for HTTP over TCP, which kernel iWARP needs")
	flag.Parse()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	h := &host{
		self:     *self,
		peer:     *peer,
		tcpPort:  uint16(*tcpPort),
		loop:     must(loop.New(loop.Config{})),
		embedded: must(loop.New(loop.Config{Provider: verbs.Soft})),
	}
	fmt.Println("provider:", h.loop.Provider().Name())
	h.serveHTTP(ctx)
	h.serveRPC()

	// In a guest that has just booted, the first request for random bytes stops the process for a
	// second while the kernel gathers entropy. That must not happen during a timed call.
	_ = rand.Text()
	awaitPeer := newBarrier(ctx, h.peer)
	awaitPeer()
	h.check(ctx, "HTTP", h.askByHTTP)
	h.check(ctx, "rpc", h.askByRPC)
	awaitPeer()
}

func (h *host) serveHTTP(ctx context.Context) {
	config := rdmanet.ListenConfig{Loop: h.loop, Fallback: &rdmanet.Fallback{Port: h.tcpPort}}
	listener := must(config.Listen(ctx, "tcp", ":"+httpPort))
	handler := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, h.self) })
	go func() { log.Fatal(http.Serve(listener, handler)) }()
}

func (h *host) serveRPC() {
	server := must(rpc.NewServer(rpc.ServerConfig{Fallback: h.embedded}))
	server.Handle(opWho, func(_ context.Context, call *rpc.Call) {
		_ = call.Reply([]byte(h.self)) // If this fails, the caller reports it.
	})
	must(server.Listen(h.loop, ":"+rpcPort))
}

func (h *host) askByHTTP(context.Context) (answer, way string) {
	dialer := rdmanet.Dialer{Loop: h.loop, Config: noDialTimeout, Fallback: &rdmanet.Fallback{Port: h.tcpPort}}
	client := http.Client{Transport: &http.Transport{DialContext: dialer.DialContext}, Timeout: time.Minute}
	response, err := client.Get("http://" + net.JoinHostPort(h.peer, httpPort))
	if err != nil {
		log.Fatal(err)
	}
	defer response.Body.Close()
	body := must(io.ReadAll(response.Body))
	return string(body), fmt.Sprintf("%+v", dialer.Fallback.Stats())
}

func (h *host) askByRPC(ctx context.Context) (answer, way string) {
	config := rpc.ClientConfig{Conn: noDialTimeout, Fallback: h.embedded}
	client := must(rpc.NewClient(h.loop, config, net.JoinHostPort(h.peer, rpcPort)))
	reply := must(client.Call(ctx, opWho, nil))
	through, _ := client.Peer()
	return string(reply), fmt.Sprintf("%s, fallback %v", through.Provider, through.Fallback)
}

// check asks the peer for its address, prints which way the call went, and ends the process if the
// answer is wrong or late.
func (h *host) check(ctx context.Context, protocol string, ask func(context.Context) (answer, way string)) {
	start := time.Now()
	answer, way := ask(ctx)
	took := time.Since(start)
	fmt.Printf("%s went by %s, in %v\n", protocol, way, took.Round(time.Millisecond))
	if answer != h.peer {
		log.Fatalf("%s: %q answered in place of %s", protocol, answer, h.peer)
	}
	if took >= limit {
		log.Fatalf("%s: that is not within %v", protocol, limit)
	}
}

// newBarrier connects the two hosts over TCP. It returns a func that waits until the peer has
// called its own func as many times.
func newBarrier(ctx context.Context, peer string) func() {
	ln := must(net.Listen("tcp", ":"+barrierPort))
	address := net.JoinHostPort(peer, barrierPort)
	var dialer net.Dialer
	out, err := dialer.DialContext(ctx, "tcp", address)
	for err != nil && ctx.Err() == nil {
		// The peer may not be listening yet.
		time.Sleep(50 * time.Millisecond)
		out, err = dialer.DialContext(ctx, "tcp", address)
	}
	must(out, err)
	in := must(ln.Accept())
	return func() {
		must(out.Write([]byte{0}))
		must(in.Read([]byte{0}))
	}
}
