package bulk

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

func (j job) newLoop() *loop.Loop {
	l, err := loop.New(loop.Config{Provider: j.Provider})
	must(err)
	return l
}

func (j job) listenWith(handler qpactor.Handler) (string, error) {
	listener, err := qpactor.Listen(j.newLoop(), j.Address, qpactor.Config{}, handler)
	if err != nil {
		return "", err
	}
	return listener.Addr().String(), nil
}

func ended(_ *qpactor.Conn, err error) { must(errors.Join(errors.New("the connection ended"), err)) }

// keepSending sends from an ordinary goroutine, whenever acks has room.
func keepSending(size int, unacknowledged chan<- struct{}, send func([]byte) error) {
	data := payload(size)
	for number := uint64(0); ; number++ {
		unacknowledged <- struct{}{}
		stamp(data, number)
		must(send(data))
	}
}

// stream is a net.Conn, on which the server answers each transfer with a byte.
type stream struct{}

func (stream) listen(j job) (address string, err error) {
	var listener net.Listener
	if j.Way == overTCP {
		listener, err = net.Listen("tcp", j.Address)
	} else {
		listener, err = (&rdmanet.ListenConfig{Loop: j.newLoop()}).Listen(context.Background(), "rdma", j.Address)
	}
	if err != nil {
		return "", err
	}
	go func() {
		conn, err := listener.Accept()
		must(err)
		data := make([]byte, j.Size)
		for number := uint64(0); err == nil; number++ {
			if _, err = io.ReadFull(conn, data); err == nil {
				must(check(data, j.Size, number))
				_, err = conn.Write(data[:1])
			}
		}
	}()
	return listener.Addr().String(), nil
}

func (stream) dial(j job, complete *atomic.Uint64) (err error) {
	var conn net.Conn
	if j.Way == overTCP {
		conn, err = net.Dial("tcp", j.Address)
	} else {
		conn, err = (&rdmanet.Dialer{Loop: j.newLoop()}).Dial("rdma", j.Address)
	}
	if err != nil {
		return err
	}
	unacknowledged := make(chan struct{}, inFlight)
	go keepSending(j.Size, unacknowledged, func(data []byte) error {
		_, err := conn.Write(data)
		return err
	})
	go func() {
		for ack := make([]byte, 1); ; complete.Add(1) {
			_, err := conn.Read(ack)
			must(err)
			<-unacknowledged
		}
	}()
	return nil
}

// messages is Send, which the server answers with a byte.
type messages struct{}

func (messages) listen(j job) (string, error) {
	var number uint64
	return j.listenWith(qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		must(check(m.Data, j.Size, number))
		number++
		_ = c.Send(m.Data[:1]) // It fails only once the client has gone.
	}})
}

func (messages) dial(j job, complete *atomic.Uint64) error {
	ctx, unacknowledged := context.Background(), make(chan struct{}, inFlight)
	c, err := qpactor.Dial(ctx, j.newLoop(), j.Address, qpactor.Config{}, qpactor.Handler{
		OnClose: ended,
		OnMessage: func(*qpactor.Conn, qpactor.Message) {
			complete.Add(1)
			<-unacknowledged
		},
	})
	if err == nil {
		go keepSending(j.Size, unacknowledged, func(data []byte) error { return c.SendContext(ctx, data) })
	}
	return err
}

// oneSided is READs or WRITEs between slices that both ends have registered.
type oneSided struct{}

const serversStamp = 7

func (oneSided) listen(j job) (string, error) {
	return j.listenWith(qpactor.Handler{OnRequest: func(r *qpactor.Request) {
		data := payload(j.Size)
		stamp(data, serversStamp)
		region, err := r.Memory().Register(data, qpactor.AllowRead|qpactor.AllowWrite)
		must(err)
		descriptor, _ := region.Remote().MarshalBinary()
		_, err = r.Accept(descriptor)
		must(err)
	}})
}

func (oneSided) dial(j job, complete *atomic.Uint64) error {
	ctx := context.Background()
	c, err := qpactor.Dial(ctx, j.newLoop(), j.Address, qpactor.Config{}, qpactor.Handler{OnClose: ended})
	if err != nil {
		return err
	}
	var remote qpactor.Remote
	if err := remote.UnmarshalBinary(c.PrivateData()); err != nil {
		return err
	}
	for range inFlight {
		data := payload(j.Size)
		region, err := c.Memory().Register(data, qpactor.AllowWrite)
		if err != nil {
			return err
		}
		go func() {
			for local := region.Buffer(0, j.Size); ; complete.Add(1) {
				if stamp(data, 0); j.Way == byWrite {
					must(c.Write(ctx, remote, 0, local))
				} else {
					must(errors.Join(c.Read(ctx, local, remote, 0), check(data, j.Size, serversStamp)))
				}
			}
		}()
	}
	return nil
}
