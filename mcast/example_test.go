package mcast_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// The examples use the embedded provider on loopback, so that they run anywhere. Elsewhere both Configs can be empty.
func Example() {
	l := must(loop.New(loop.Config{Provider: verbs.Soft}))
	defer l.Close()
	config, heard := mcast.Config{LocalAddr: netip.MustParseAddr("127.0.0.1")}, make(chan string, 8)
	subscriber := must(mcast.Open(l, config, mcast.Handler{
		OnDatagram: func(_ *mcast.Endpoint, d mcast.Datagram) { heard <- fmt.Sprintf("%s: %q", d.Group, d.Data) },
	}))
	must(subscriber.Join(context.Background(), "239.255.1.2", mcast.JoinConfig{}))

	publisher := must(mcast.Open(l, config, mcast.Handler{}))
	group := must(publisher.Join(context.Background(), "239.255.1.2", mcast.JoinConfig{SendOnly: true}))
	if err := group.Publish([]byte("hello")); err == nil {
		fmt.Println(<-heard)
	}
	// Output: 239.255.1.2: "hello"
}

// JoinFunc never waits, so it also works in the callbacks of an inline loop.
func ExampleEndpoint_JoinFunc() {
	l := must(loop.New(loop.Config{Provider: verbs.Soft, Inline: true}))
	defer l.Close()
	closed := make(chan error, 1)
	must(mcast.Open(l, mcast.Config{LocalAddr: netip.MustParseAddr("127.0.0.1")}, mcast.Handler{
		OnOpen: func(e *mcast.Endpoint) {
			err := e.JoinFunc("239.255.1.3", mcast.JoinConfig{}, func(g *mcast.Group, err error) {
				fmt.Println("joined", g, err)
				_ = e.Close()
			})
			if err != nil {
				e.Abort(err)
			}
		},
		OnClose: func(_ *mcast.Endpoint, err error) { closed <- err },
	}))
	fmt.Println("closed", <-closed)
	// Output:
	// joined 239.255.1.3 <nil>
	// closed <nil>
}
