//go:build cgo && linux

package nulldev

import (
	"net/netip"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// listenAddr is where the null device's peers dial. It is only a label, since nothing is ever sent.
var listenAddr = netip.AddrPortFrom(netip.MustParseAddr("192.0.2.1"), port)

// startServer returns when the server is ready for traffic.
func (j job) startServer() error {
	switch j.Server {
	case cLoop, binding:
		run, err := openBaseline(j.Server, j.Conns)
		if err != nil {
			return err
		}
		go func() { die(run()) }()
		return nil
	case bareVerbs:
		s := acceptOnVerbs(j.Conns)
		go func() { die(s.run()) }()
		return nil
	case unicast:
		return j.echoDatagrams()
	default:
		return j.echoMessages()
	}
}

func ended[Actor any](_ Actor, err error) { die(child.Ended("an actor", err)) }

func (j job) echoMessages() error {
	loops := 1
	if j.Server == twoLoops {
		loops = 2
	}
	group, err := loop.NewGroup(loops, j.Config(verbs.RDMACore))
	if err != nil {
		return err
	}
	var open atomic.Int64
	handler := echo.Handler()
	handler.OnOpen = func(*qpactor.Conn) { open.Add(1) }
	handler.OnClose = ended
	config := qpactor.Config{Raw: j.Server == raw}
	if _, err := qpactor.ListenGroup(group, listenAddr.String(), config, handler); err != nil {
		return err
	}
	dial(j.Conns, j.Server)
	_, err = await("the connections", func(counters) bool { return open.Load() == int64(j.Conns) })
	return err
}

func (j job) echoDatagrams() error {
	l, err := j.NewLoop(verbs.RDMACore)
	if err != nil {
		return err
	}
	_, err = qpactor.OpenEndpoint(l, qpactor.EndpointConfig{LocalAddr: listenAddr.Addr()}, qpactor.EndpointHandler{
		OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
			if err := e.Send(d.From, d.Data); err != nil {
				e.Abort(err)
			}
		},
		OnSendError: func(e *qpactor.Endpoint, _ qpactor.Peer, err error) { e.Abort(err) },
		OnClose:     ended[*qpactor.Endpoint],
	})
	return err
}
