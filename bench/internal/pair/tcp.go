package pair

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rdmanet"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	prefixSize = 4
	readBuffer = 16 << 10
)

// framer is one end of a TCP connection, on which each message follows its length. It answers all
// the messages of one read with one write, and allocates nothing.
type framer struct {
	// answer returns the reply to a message, or nil.
	answer func([]byte) []byte
	// out holds the bytes to write next.
	out []byte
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
	f.out = binary.BigEndian.AppendUint32(f.out, uint32(len(message)))
	f.out = append(f.out, message...)
}

// feed answers the whole messages at the start of in, and returns how many bytes they took. It
// replaces f.out with the replies.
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

// netStack is a contender that uses net.Conn, with a goroutine for each connection.
type netStack struct {
	Listen func(network, address string) (net.Listener, error)
	Dial   func(network, address string) (net.Conn, error)
}

var tcpStack = netStack{Listen: net.Listen, Dial: net.Dial}

// unixStack listens at an abstract address that the kernel chooses, so it leaves no file.
var unixStack = netStack{
	Listen: func(_, _ string) (net.Listener, error) { return net.Listen("unix", "") },
	Dial:   func(_, address string) (net.Conn, error) { return net.Dial("unix", address) },
}

// rdmanetStack runs on that package's shared loop, unless the job needs another mode.
func (j job) rdmanetStack() netStack {
	var l *loop.Loop
	if j.Mode != (echo.Mode{}) {
		l = j.newLoop()
	}
	listen := func(network, address string) (net.Listener, error) {
		return (&rdmanet.ListenConfig{Loop: l}).Listen(context.Background(), network, address)
	}
	return netStack{Listen: listen, Dial: (&rdmanet.Dialer{Loop: l}).Dial}
}

// serve gives each connection a goroutine, which calls handle and then closes the connection.
func (s netStack) serve(on string, handle func(net.Conn) error) (address string) {
	listener := child.Must(s.Listen("tcp", on))
	go func() {
		for {
			conn := child.Must(listener.Accept())
			go func() {
				_ = handle(conn) // The client reports failures.
				_ = conn.Close()
			}()
		}
	}()
	return listener.Addr().String()
}

func (s netStack) connect(address string) net.Conn {
	conn := child.Must(s.Dial("tcp", address))
	if ours, ok := conn.(*rdmanet.Conn); ok {
		carriers.watch(func() verbs.Carrier { return ours.Stats().Carrier })
	}
	return conn
}

func (s netStack) listen(on string) string {
	return s.serve(on, func(conn net.Conn) error { return converse(conn, newServerFramer()) })
}

func (s netStack) dial(address string, callers []*caller) {
	for _, c := range callers {
		conn := s.connect(address)
		go func() { child.Check(converse(conn, newClientFramer(c))) }()
	}
}

func converse(conn net.Conn, f *framer) error {
	in := make([]byte, readBuffer)
	filled := 0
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
		used := f.feed(in[:filled])
		filled = copy(in, in[used:filled])
	}
	return fmt.Errorf("a message is larger than %d bytes", readBuffer)
}
