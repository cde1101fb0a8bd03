package rdmanet_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

// An HTTP server and its client each change one line.
func Example() {
	ln, err := rdmanet.Listen("tcp", ":0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "hello over RDMA")
	})}
	go func() { _ = server.Serve(ln) }()
	defer server.Close()

	client := &http.Client{Transport: &http.Transport{DialContext: rdmanet.DialContext}}
	response, err := client.Get("http://" + ln.Addr().String())
	if err != nil {
		log.Print(err)
		return
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	fmt.Println(string(body), err)
	// Output: hello over RDMA <nil>
}

// A loop of your own takes a logger and limits, and has Stats.
func ExampleDialer() {
	l, err := loop.New(loop.Config{MemoryLimit: 64 << 20})
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	ln, err := (&rdmanet.ListenConfig{Loop: l, Backlog: 16}).Listen(context.Background(), "rdma", ":0")
	if err != nil {
		log.Print(err)
		return
	}
	defer ln.Close()

	dialer := rdmanet.Dialer{Loop: l, Config: qpactor.Config{PeerTimeout: 10 * time.Second}}
	c, err := dialer.Dial("rdma", ln.Addr().String())
	if err != nil {
		log.Print(err)
		return
	}
	fmt.Fprint(c, "hello")
	fmt.Println(c.Close(), c.(*rdmanet.Conn).Stats().BytesSent)
	// Output: <nil> 5
}
