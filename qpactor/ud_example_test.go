package qpactor_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func ExampleListenEndpoints() {
	l := must(loop.New(loop.Config{Provider: verbs.Soft}))
	defer l.Close()
	ln := must(qpactor.ListenEndpoints(l, "127.0.0.1:0", qpactor.EndpointConfig{}, qpactor.EndpointHandler{
		OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
			if err := e.Send(d.From, d.Data); err != nil {
				log.Print(err)
			}
		},
	}))

	reply := make(chan string)
	e := must(qpactor.DialEndpoint(context.Background(), l, ln.Addr().String(), qpactor.EndpointConfig{}, qpactor.EndpointHandler{
		OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) {
			reply <- fmt.Sprintf("%q from %s", d.Data, d.From.Addr())
		},
	}))
	if err := e.Send(e.Peer(), []byte("hello")); err == nil {
		fmt.Println(<-reply)
	}
	// Output: "hello" from 127.0.0.1
}

func ExampleEndpoint_PeerAt() {
	l := must(loop.New(loop.Config{Provider: verbs.Soft}))
	defer l.Close()
	config, got := qpactor.EndpointConfig{LocalAddr: netip.MustParseAddr("127.0.0.1")}, make(chan uint32)
	receiver := must(qpactor.OpenEndpoint(l, config, qpactor.EndpointHandler{
		OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { got <- d.Immediate },
	}))

	// These three values could come by any other channel.
	sender := must(qpactor.OpenEndpoint(l, config, qpactor.EndpointHandler{}))
	peer := must(sender.PeerAt(receiver.LocalAddr(), receiver.QPNumber(), receiver.QKey()))
	if err := sender.SendImmediate(peer, nil, 42); err == nil {
		fmt.Println(<-got)
	}
	// Output: 42
}
