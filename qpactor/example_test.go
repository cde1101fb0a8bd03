package qpactor_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// The examples use the embedded provider, so that they run anywhere.
func Example() {
	l := must(loop.New(loop.Config{Provider: verbs.Soft}))
	defer l.Close()
	ln := must(qpactor.Listen(l, "127.0.0.1:0", qpactor.Config{}, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if err := c.Send(m.Data); err != nil {
				c.Abort(err)
			}
		},
	}))

	closed := make(chan error)
	c := must(qpactor.Dial(context.Background(), l, ln.Addr().String(), qpactor.Config{}, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { fmt.Printf("got %q\n", m.Data) },
		OnClose:   func(_ *qpactor.Conn, err error) { closed <- err },
	}))
	fmt.Println("sent:", errors.Join(c.Send([]byte("hello")), c.Close()) == nil && <-closed == nil)
	// Output:
	// got "hello"
	// sent: true
}

func ExampleRequest_Reject() {
	l := must(loop.New(loop.Config{Provider: verbs.Soft}))
	defer l.Close()
	ln := must(qpactor.Listen(l, "127.0.0.1:0", qpactor.Config{}, qpactor.Handler{
		OnRequest: func(r *qpactor.Request) {
			if string(r.PrivateData()) == "v2" {
				_, _ = r.Accept(nil)
			} else {
				_ = r.Reject([]byte("need v2"))
			}
		},
	}))

	_, err := qpactor.Dial(context.Background(), l, ln.Addr().String(), qpactor.Config{PrivateData: []byte("v1")}, qpactor.Handler{})
	if rejection, ok := errors.AsType[*cmevents.RejectError](err); ok {
		fmt.Printf("%q\n", rejection.PrivateData)
	}
	// Output: "need v2"
}

func ExampleConn_Read() {
	l, ctx := must(loop.New(loop.Config{Provider: verbs.Soft})), context.Background()
	defer l.Close()
	type session struct{ region *qpactor.Region }
	ln := must(qpactor.Listen(l, "127.0.0.1:0", qpactor.Config{}, qpactor.Handler{
		OnRequest: func(r *qpactor.Request) {
			region := must(r.Memory().Expose(4096, qpactor.AllowRead))
			copy(region.Bytes(), "read without the server's help")
			c := must(r.Accept(must(region.Remote().MarshalBinary())))
			qpactor.State[session](c).region = region
		},
		OnClose: func(c *qpactor.Conn, _ error) { _ = qpactor.State[session](c).region.Close() },
	}))

	c := must(qpactor.Dial(ctx, l, ln.Addr().String(), qpactor.Config{}, qpactor.Handler{}))
	var remote qpactor.Remote
	dst := must(c.Memory().NewReadBuffer(30))
	defer dst.Release()
	if err := errors.Join(remote.UnmarshalBinary(c.PrivateData()), c.Read(ctx, dst, remote, 0)); err != nil {
		fmt.Println(err)
	}
	fmt.Printf("%s\n", dst.Bytes())
	// Output: read without the server's help
}
