package pair

import (
	"net"
	"os"

	"github.com/panjf2000/gnet/v2"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
)

// gnetStack is gnet with one event loop at each end.
type gnetStack struct{}

func gnetOptions() []gnet.Option {
	return []gnet.Option{gnet.WithTCPNoDelay(gnet.TCPNoDelay), gnet.WithLogger(zap.NewNop().Sugar())}
}

func (gnetStack) listen(on string) string {
	events := &gnetEvents{booted: make(chan gnet.Engine, 1)}
	go func() { child.Check(gnet.Run(events, "tcp://"+on, gnetOptions()...)) }()
	// gnet does not tell which port it was given, but its socket does.
	engine := <-events.booted
	file := os.NewFile(uintptr(child.Must(engine.Dup())), "listener")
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

// gnetEvents handles the connections of either end. Each connection's context is its framer.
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
	used := f.feed(child.Must(c.Peek(-1)))
	if used > 0 {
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
		child.Exit(child.Ended("a connection", err))
	}
	return gnet.None
}
