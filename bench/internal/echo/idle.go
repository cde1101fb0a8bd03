package echo

import (
	"context"
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// OpenIdle dials that many connections to an echo server, checks one echo on each, and leaves them
// open. It is for a child, which it ends if one of them fails.
func OpenIdle(l *loop.Loop, address string, conns int) {
	const concurrentDials = 32
	var dialers sync.WaitGroup
	for first := range concurrentDials {
		dialers.Go(func() {
			for id := first; id < conns; id += concurrentDials {
				echoOnce(l, address, id)
			}
		})
	}
	dialers.Wait()
}

func echoOnce(l *loop.Loop, address string, id int) {
	messages := &Stream{ID: uint32(id)}
	echoed := make(chan error, 1)
	child.Must(qpactor.Dial(context.Background(), l, address, qpactor.Config{}, qpactor.Handler{
		OnOpen:    func(c *qpactor.Conn) { child.Check(c.Send(messages.Next())) },
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { echoed <- messages.Check(m.Data) },
		OnClose:   func(_ *qpactor.Conn, err error) { child.Exit(child.Ended(fmt.Sprint("connection ", id), err)) },
	}))
	child.Check(<-echoed)
}
