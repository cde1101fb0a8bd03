// Command passive exposes one region to every client, and tells of each WRITE with immediate
// data in a message. It is built with the release, and so may use only the release's API.
package main

import (
	"flag"
	"fmt"
	"log"
	"sync"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func main() {
	var config qpactor.Config
	address := flag.String("listen", "127.0.0.1:0", "the address to listen on")
	size := flag.Int("size", 1<<20, "the bytes to expose")
	flag.DurationVar(&config.PeerTimeout, "peer-timeout", 0, "Config.PeerTimeout")
	flag.Parse()

	l, err := loop.New(loop.Config{})
	check(err)
	var expose sync.Once
	var descriptor []byte
	listener, err := qpactor.Listen(l, *address, config, qpactor.Handler{
		OnRequest: func(r *qpactor.Request) {
			expose.Do(func() {
				region, err := r.Memory().Expose(*size, qpactor.AllowRead|qpactor.AllowWrite)
				check(err)
				descriptor, _ = region.Remote().MarshalBinary()
			})
			_, err := r.Accept(descriptor)
			check(err)
		},
		OnWriteImmediate: func(c *qpactor.Conn, w qpactor.WriteNotice) { check(c.Send(fmt.Append(nil, w.Immediate, w.Length))) },
		OnClose:          func(_ *qpactor.Conn, err error) { fmt.Println("closed:", err) },
	})
	check(err)
	fmt.Println("listening on", listener.Addr())
	<-l.Done()
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
