package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Both ends of a ping send pingHello as private data. A message's first byte says what the responder does with it.
const (
	pingHello = "rdmaloop-ping/1"

	kindEcho = 'e'
	// kindSink is counted and dropped, and kindTotal is answered with that count of bytes, as 8 big-endian bytes.
	kindSink  = 's'
	kindTotal = 't'

	largestPing = 1 << 20
	mostClients = 64
)

// respond answers pings at address, and tells ended how each client left.
func respond(l *loop.Loop, address string, ended func(*qpactor.Conn, error)) (*qpactor.Listener, error) {
	type sunk struct{ bytes uint64 }
	return qpactor.Listen(l, address, qpactor.Config{MaxMessageSize: largestPing, MaxConns: mostClients}, qpactor.Handler{
		OnRequest: func(r *qpactor.Request) {
			if string(r.PrivateData()) == pingHello {
				_, _ = r.Accept([]byte(pingHello)) // It fails only if the client has given up.
			}
		},
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			var err error
			switch {
			case len(m.Data) == 0:
				err = errors.New("the client sent an empty message")
			case m.Data[0] == kindEcho:
				err = c.Send(m.Data)
			case m.Data[0] == kindSink:
				qpactor.State[sunk](c).bytes += uint64(len(m.Data))
			case m.Data[0] == kindTotal:
				err = c.Send(binary.BigEndian.AppendUint64(nil, qpactor.State[sunk](c).bytes))
			default:
				err = fmt.Errorf("the client sent a message of unknown kind %q", m.Data[0])
			}
			if err != nil {
				c.Abort(err)
			}
		},
		OnClose: ended,
	})
}

// listenEvent is a line of "ping --listen --json".
type listenEvent struct {
	// Event is "listening", "served" or "failed".
	Event    string             `json:"event"`
	Address  netip.AddrPort     `json:"address,omitzero"`
	Provider verbs.ProviderName `json:"provider,omitempty"`
	Messages uint64             `json:"messages,omitempty"`
	Bytes    uint64             `json:"bytes,omitempty"`
	Error    string             `json:"error,omitempty"`
}

func listenForPings(ctx context.Context, o pingOptions, con console) (status int) {
	var printing sync.Mutex
	say := func(w io.Writer, e listenEvent, text string) {
		printing.Lock()
		defer printing.Unlock()
		if o.json {
			_ = newEncoder(con.out).Encode(e) // A closed output is no reason to stop answering.
		} else {
			fmt.Fprintln(w, text)
		}
	}
	fail := func(err error) int {
		say(con.err, listenEvent{Event: "failed", Error: err.Error()}, "rdmaloop ping: "+err.Error())
		return exitFailed
	}

	l, err := loop.New(loop.Config{Inline: true})
	if err != nil {
		return fail(err)
	}
	// Printing can block, which an inline callback must not.
	var reports sync.WaitGroup
	defer reports.Wait()
	defer l.Close()
	ln, err := respond(l, o.address, func(c *qpactor.Conn, err error) {
		stats := c.Stats()
		e := listenEvent{Event: "served", Address: c.RemoteAddr(), Messages: stats.MessagesReceived, Bytes: stats.BytesReceived}
		text := fmt.Sprintf("served %s: %d messages, %s", e.Address, e.Messages, bytesIn(e.Bytes))
		if err != nil {
			e.Error = err.Error()
			text += "; " + e.Error
		}
		reports.Go(func() { say(con.out, e, text) })
	})
	if err != nil {
		return fail(err)
	}
	say(con.out, listenEvent{Event: "listening", Address: ln.Addr(), Provider: l.Provider().Name()},
		fmt.Sprintf("listening on %s\nprovider %s, because %s\nat the other end, run: rdmaloop ping %s",
			ln.Addr(), l.Provider().Name(), l.Provider().Reason(), addressToDial(l.Provider(), ln.Addr())))
	select {
	case <-ctx.Done():
		return exitOK
	case <-ln.Done():
		return fail(ln.Err())
	}
}

// addressToDial replaces a wildcard by an address that another host can reach.
func addressToDial(p *verbs.Provider, listening netip.AddrPort) string {
	if !listening.Addr().IsUnspecified() {
		return listening.String()
	}
	devices, _ := p.Devices()
	for _, device := range devices {
		for _, port := range describeDevice(device).Ports {
			for _, addr := range port.Addresses {
				if port.state == verbs.PortActive && addr.IsGlobalUnicast() && (addr.Is4() || listening.Addr().Is6()) {
					return netip.AddrPortFrom(addr, listening.Port()).String()
				}
			}
		}
	}
	return fmt.Sprintf("THIS-HOST:%d", listening.Port())
}
