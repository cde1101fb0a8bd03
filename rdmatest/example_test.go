package rdmatest_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmatest"
)

// echo is the handler under test.
var echo = qpactor.Handler{
	OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		if err := c.Send(m.Data); err != nil {
			c.Abort(err)
		}
	},
}

// In a test, rdmatest.Pair(t, ...) does the same on a fabric that it closes for you.
func Example() {
	fabric, err := rdmatest.New(rdmatest.Config{ReorderSeed: 1})
	if err != nil {
		log.Fatal(err)
	}
	defer fabric.Close()

	replies := make(chan string, 1)
	client, _, err := fabric.Pair(context.Background(), qpactor.Config{}, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { replies <- string(m.Data) },
	}, echo)
	if err != nil {
		log.Fatal(err)
	}
	if err := client.Send([]byte("hello")); err != nil {
		log.Fatal(err)
	}
	fmt.Println(<-replies)
	// Output: hello
}

func ExampleBreak() {
	fabric, err := rdmatest.New(rdmatest.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer fabric.Close()

	ended := make(chan error, 1)
	_, server, err := fabric.Pair(context.Background(), qpactor.Config{}, qpactor.Handler{
		OnClose: func(_ *qpactor.Conn, err error) { ended <- err },
	}, echo)
	if err != nil {
		log.Fatal(err)
	}
	if err := rdmatest.Break(server); err != nil {
		log.Fatal(err)
	}
	fmt.Println("the client heard of it:", <-ended != nil)
	// Output: the client heard of it: true
}

func ExampleFabric_RemoveDevice() {
	fabric, err := rdmatest.New(rdmatest.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer fabric.Close()

	ln, err := qpactor.Listen(fabric.Loop(), fabric.ListenAddr(), qpactor.Config{}, echo)
	if err != nil {
		log.Fatal(err)
	}
	fabric.RemoveDevice()
	<-ln.Done()
	fmt.Println("removed:", errors.Is(ln.Err(), cmevents.ErrDeviceRemoved))

	fabric.RestoreDevice()
	_, err = qpactor.Listen(fabric.Loop(), fabric.ListenAddr(), qpactor.Config{}, echo)
	fmt.Println("listening again:", err == nil)
	// Output:
	// removed: true
	// listening again: true
}
