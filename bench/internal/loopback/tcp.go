package loopback

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/panjf2000/gnet/v2"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/rdmanet"
)

const (
	prefixSize = 4
	readBuffer = 16 << 10
)

// framer is one end of a TCP connection. It answers all the messages of one read
// with one write, and allocates nothing.
type framer struct {
	// answer returns the reply to a message, or nil.
	answer func([]byte) []byte
	out    []byte
}

func newServerFramer() *framer {
	return &framer{answer: func(message []byte) []byte { return message }}
}

// newClientFramer starts with the caller's first messages in out.
func newClientFramer(c *caller) *framer {
	f := &framer{answer: c.answer}
	for range c.inFlight {
		f.add(c.Next())
	}
	return f
}

func (f *framer) add(message []byte) {
	f.out = append(binary.BigEndian.AppendUint32(f.out, uint32(len(message))), message...)
}

// feed sets out to the replies to in's whole messages, and returns how many bytes those took.
func (f *framer) feed(in []byte) (used int) {
	f.out = f.out[:0]
	for len(in)-used >= prefixSize {
		end := used + prefixSize + int(binary.BigEndian.Uint32(in[used:]))
		if end > len(in) {
			break
		}
		if reply := f.answer(in[used+prefixSize : end]); reply != nil {
			f.add(reply)
		}
		used = end
	}
	return used
}

// netStack is net.Conn, with a goroutine for each connection.
type netStack struct {
	Listen func(network, address string) (net.Listener, error)
	Dial   func(network, address string) (net.Conn, error)
}

var tcp, rdma = netStack{net.Listen, net.Dial}, netStack{rdmanet.Listen, rdmanet.Dial}

func (s netStack) listen(on string) (string, error) {
	listener, err := s.Listen("tcp", on)
	if err != nil {
		return "", err
	}
	go func() {
		for {
			conn, err := listener.Accept()
			must(err)
			go func() { _ = converse(conn, newServerFramer()) }() // the client reports failures
		}
	}()
	return listener.Addr().String(), nil
}

func (s netStack) dial(address string, callers []*caller) error {
	for _, c := range callers {
		conn, err := s.Dial("tcp", address)
		if err != nil {
			return err
		}
		go func() { must(converse(conn, newClientFramer(c))) }()
	}
	return nil
}

func converse(conn net.Conn, f *framer) error {
	defer conn.Close()
	in, filled := make([]byte, readBuffer), 0
	for filled < len(in) {
		if len(f.out) > 0 {
			if _, err := conn.Write(f.out); err != nil {
				return err
			}
		}
		n, err := conn.Read(in[filled:])
		if err != nil {
			return err
		}
		filled += n
		filled = copy(in, in[f.feed(in[:filled]):filled])
	}
	return fmt.Errorf("a message is larger than %d bytes", readBuffer)
}

// gnetStack is gnet with one event loop at each end.
type gnetStack struct{}

func gnetOptions() []gnet.Option {
	return []gnet.Option{gnet.WithTCPNoDelay(gnet.TCPNoDelay), gnet.WithLogger(zap.NewNop().Sugar())}
}

func (gnetStack) listen(on string) (string, error) {
	events := &gnetEvents{booted: make(chan gnet.Engine, 1)}
	go func() { must(gnet.Run(events, "tcp://"+on, gnetOptions()...)) }()
	fd, err := (<-events.booted).Dup()
	if err != nil {
		return "", err
	}
	// gnet does not tell which port it was given, but its socket does.
	file := os.NewFile(uintptr(fd), "listener")
	defer file.Close()
	listener, err := net.FileListener(file)
	if err != nil {
		return "", err
	}
	defer listener.Close()
	return listener.Addr().String(), nil
}

func (gnetStack) dial(address string, callers []*caller) error {
	client, err := gnet.NewClient(&gnetEvents{}, gnetOptions()...)
	if err != nil {
		return err
	}
	if err := client.Start(); err != nil {
		return err
	}
	for _, c := range callers {
		if _, err := client.DialContext("tcp", address, newClientFramer(c)); err != nil {
			return err
		}
	}
	return nil
}

type gnetEvents struct {
	gnet.BuiltinEventEngine
	// booted is nil in a client.
	booted chan gnet.Engine
}

func (e *gnetEvents) OnBoot(engine gnet.Engine) gnet.Action {
	if e.booted != nil {
		e.booted <- engine
	}
	return gnet.None
}

func (e *gnetEvents) OnOpen(c gnet.Conn) ([]byte, gnet.Action) {
	if c.Context() == nil {
		c.SetContext(newServerFramer())
	}
	return c.Context().(*framer).out, gnet.None
}

func (e *gnetEvents) OnTraffic(c gnet.Conn) gnet.Action {
	f := c.Context().(*framer)
	in, err := c.Peek(-1)
	must(err)
	if used := f.feed(in); used > 0 {
		_, err = c.Discard(used)
		must(err)
	}
	if len(f.out) > 0 {
		if _, err := c.Write(f.out); err != nil {
			return gnet.Close
		}
	}
	return gnet.None
}

func (e *gnetEvents) OnClose(_ gnet.Conn, err error) gnet.Action {
	if e.booted == nil {
		must(errors.Join(errors.New("a connection ended"), err))
	}
	return gnet.None
}
