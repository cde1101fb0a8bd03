package pair

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/panjf2000/gnet/v2"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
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

func (s netStack) listen(on string) string {
	listener := child.Must(s.Listen("tcp", on))
	go func() {
		for {
			conn := child.Must(listener.Accept())
			go func() { _ = converse(conn, newServerFramer()) }() // the client reports failures
		}
	}()
	return listener.Addr().String()
}

func (s netStack) dial(address string, callers []*caller) {
	for _, c := range callers {
		conn := child.Must(s.Dial("tcp", address))
		go func() { child.Check(converse(conn, newClientFramer(c))) }()
	}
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

func (gnetStack) listen(on string) string {
	events := &gnetEvents{booted: make(chan gnet.Engine, 1)}
	go func() { child.Check(gnet.Run(events, "tcp://"+on, gnetOptions()...)) }()
	// gnet does not tell which port it was given, but its socket does.
	file := os.NewFile(uintptr(child.Must((<-events.booted).Dup())), "listener")
	defer file.Close()
	listener := child.Must(net.FileListener(file))
	defer listener.Close()
	return listener.Addr().String()
}

func (gnetStack) dial(address string, callers []*caller) {
	client := child.Must(gnet.NewClient(&gnetEvents{}, gnetOptions()...))
	child.Check(client.Start())
	for _, c := range callers {
		child.Must(client.DialContext("tcp", address, newClientFramer(c)))
	}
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
	if used := f.feed(child.Must(c.Peek(-1))); used > 0 {
		child.Must(c.Discard(used))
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
		child.Exit(errors.Join(errors.New("a connection ended"), err))
	}
	return gnet.None
}
