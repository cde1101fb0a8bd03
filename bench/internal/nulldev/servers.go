//go:build cgo && linux

package nulldev

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// These only label the null device's traffic.
const (
	deviceAddr = "192.0.2.1"
	groupAddr  = "239.1.2.3"
)

// startServer returns when the server is ready for traffic.
func (j job) startServer() error {
	if j.Server == cLoop || j.Server == goLoop {
		run, err := openBaseline(j.Server, j.Conns)
		if err == nil {
			go func() { die(run()) }()
		}
		return err
	}
	if j.Server == twoLoops || j.Server == raw || j.Server == managed {
		return j.echoMessages()
	}
	l, err := j.NewLoop(verbs.RDMACore)
	switch {
	case err != nil:
		return err
	case j.Server == unicast:
		return echoDatagrams(l)
	default:
		return echoToGroup(l)
	}
}

func ended[Actor any](_ Actor, err error) { die(errors.Join(errors.New("an actor ended"), err)) }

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
	handler.OnOpen, handler.OnClose = func(*qpactor.Conn) { open.Add(1) }, ended
	if _, err := qpactor.ListenGroup(group, deviceAddr+":7471", qpactor.Config{Raw: j.Server == raw}, handler); err != nil {
		return err
	}
	dial(j.Conns, j.Server != raw)
	return await("the connections", func(counters) bool { return open.Load() == int64(j.Conns) })
}

func echoDatagrams(l *loop.Loop) error {
	_, err := qpactor.OpenEndpoint(l, qpactor.EndpointConfig{LocalAddr: netip.MustParseAddr(deviceAddr)}, qpactor.EndpointHandler{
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

func echoToGroup(l *loop.Loop) error {
	e, err := mcast.Open(l, mcast.Config{LocalAddr: netip.MustParseAddr(deviceAddr)}, mcast.Handler{
		OnDatagram: func(e *mcast.Endpoint, d mcast.Datagram) {
			if err := d.Group.Publish(d.Data); err != nil {
				e.Abort(err)
			}
		},
		OnSendError: func(e *mcast.Endpoint, _ qpactor.Peer, err error) { e.Abort(err) },
		OnClose:     ended[*mcast.Endpoint],
	})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	_, err = e.Join(ctx, groupAddr, mcast.JoinConfig{})
	return err
}
