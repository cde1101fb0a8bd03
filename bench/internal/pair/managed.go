package pair

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func (j job) newLoop() *loop.Loop { return child.Must(j.NewLoop(j.Provider)) }

// listenWith and dialWith make managed connections with the zero Config.
func (j job) listenWith(on string, handler qpactor.Handler) (address string) {
	return child.Must(qpactor.Listen(j.newLoop(), on, qpactor.Config{}, handler)).Addr().String()
}

func dialWith(l *loop.Loop, address string, handler qpactor.Handler) *qpactor.Conn {
	handler.OnClose = func(_ *qpactor.Conn, err error) { child.Exit(child.Ended("a connection", err)) }
	c := child.Must(qpactor.Dial(context.Background(), l, address, qpactor.Config{}, handler))
	carriers.watch(c.QP().Carrier)
	return c
}

// managed is an echo server, and a connection for each caller, on one loop at each end.
type managed struct{ job }

func (m managed) listen(on string) string { return m.listenWith(on, echo.Handler()) }

func (m managed) dial(address string, callers []*caller) {
	l := m.newLoop()
	echo.OpenIdle(l, address, m.Idle)
	for _, c := range callers {
		if m.Stack == callbacks {
			sendFromCallbacks(l, address, c)
		} else {
			sendFromGoroutine(l, address, c, m.Stack == polled)
		}
	}
}

func sendFromCallbacks(l *loop.Loop, address string, caller *caller) {
	dialWith(l, address, qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			for range caller.inFlight {
				child.Check(c.Send(caller.Next()))
			}
		},
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if next := caller.answer(m.Data); next != nil {
				child.Check(c.Send(next))
			}
		},
	})
}

func sendFromGoroutine(l *loop.Loop, address string, caller *caller, poll bool) {
	var reply []byte
	arrived := make(chan struct{}, 1)
	c := dialWith(l, address, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
		reply = append(reply[:0], m.Data...)
		arrived <- struct{}{}
	}})
	go caller.keepCalling(func(request []byte) []byte {
		child.Check(c.Send(request))
		if poll {
			c.Poll()
		}
		<-arrived
		return reply
	})
}

// withNeighbour makes round trips between callbacks. A second connection, the neighbour, makes a
// request after each pause.
type withNeighbour struct{ job }

const (
	neighbourPause = time.Millisecond
	// A blocking neighbour's handler sleeps this long for one request in blocksEvery.
	blocksFor   = 5 * time.Millisecond
	blocksEvery = 10
)

func (n withNeighbour) listen(on string) string {
	var neighboursRequests int
	reply := echo.Handler().OnMessage
	return n.listenWith(on, qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		// The neighbour's requests are told apart by their size.
		if len(m.Data) != echo.MessageSize {
			neighboursRequests++
			if n.Stack == blockingNeighbour && neighboursRequests%blocksEvery == 0 {
				time.Sleep(blocksFor)
			}
		}
		reply(c, m)
	}})
}

func (n withNeighbour) dial(address string, callers []*caller) {
	l := n.newLoop()
	request := func(c *qpactor.Conn) { child.Check(c.Send([]byte("neighbour"))) }
	dialWith(l, address, qpactor.Handler{
		OnOpen:    request,
		OnMessage: func(c *qpactor.Conn, _ qpactor.Message) { c.AfterFunc(neighbourPause, func() { request(c) }) },
	})
	sendFromCallbacks(l, address, callers[0])
}

// oneWay is a goroutine that sends as fast as it may, to a server that checks and counts the
// messages.
type oneWay struct {
	job
	// expected makes the messages. The client sends them, and the server compares with them.
	expected echo.Stream
}

func (o *oneWay) arrived() uint64 { return uint64(o.expected.Sent.Load()) }

func (o *oneWay) listen(on string) string {
	return o.listenWith(on, qpactor.Handler{OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
		if !bytes.Equal(m.Data, o.expected.Next()) {
			child.Exit(errors.New("a message of the stream is wrong or missing"))
		}
	}})
}

func (o *oneWay) dial(address string, callers []*caller) {
	c := dialWith(o.newLoop(), address, qpactor.Handler{OnMessage: func(*qpactor.Conn, qpactor.Message) {}})
	go callers[0].keepDoing(func() { child.Check(c.SendContext(context.Background(), o.expected.Next())) })
}

// endpoints makes round trips between the callbacks of two UD endpoints.
type endpoints struct{ job }

func (u endpoints) listen(on string) string {
	return child.Must(qpactor.ListenEndpoints(u.newLoop(), on, qpactor.EndpointConfig{}, qpactor.EndpointHandler{
		OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) { child.Check(e.Send(d.From, d.Data)) },
	})).Addr().String()
}

func (u endpoints) dial(address string, callers []*caller) {
	handler := qpactor.EndpointHandler{
		OnOpen: func(e *qpactor.Endpoint) { child.Check(e.Send(e.Peer(), callers[0].Next())) },
		OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
			if next := callers[0].answer(d.Data); next != nil {
				child.Check(e.Send(d.From, next))
			}
		},
	}
	child.Must(qpactor.DialEndpoint(context.Background(), u.newLoop(), address, qpactor.EndpointConfig{}, handler))
}
