package main

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"sync"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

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

// server runs the --listen end of ping or selftest, and prints what happens to it.
type server struct {
	// command is "ping" or "selftest".
	command string
	console console.Console
	// printing guards the console.
	printing sync.Mutex
	// logging counts the goroutines of logClient.
	logging sync.WaitGroup
}

// listenFunc starts a command's listener on a loop.
type listenFunc func(*loop.Loop) (*qpactor.Listener, error)

// run starts a loop with a listener on it, and serves until ctx ends or the listener fails.
func (s *server) run(ctx context.Context, config loop.Config, listen listenFunc) (status int) {
	l, err := loop.New(config)
	if err != nil {
		return s.fail(err)
	}
	// Closing the loop ends its connections, and those are logged too.
	defer s.logging.Wait()
	defer l.Close()
	ln, err := listen(l)
	if err != nil {
		return s.fail(err)
	}
	s.announce(l.Provider(), ln.Addr())
	select {
	case <-ctx.Done():
		return exitOK
	case <-ln.Done():
		return s.fail(ln.Err())
	}
}

func (s *server) announce(provider *verbs.Provider, address netip.AddrPort) {
	event := listenEvent{Event: "listening", Address: address, Provider: provider.Name()}
	text := fmt.Sprintf("listening on %s\nprovider %s\nat the other end, run: rdmaloop %s %s",
		address, console.Provider(provider), s.command, addressToDial(provider, address))
	s.print(s.console.Out, event, text)
}

// logClient is an OnClose callback that prints what the client sent, and how it left.
func (s *server) logClient(c *qpactor.Conn, cause error) {
	stats := c.Stats()
	event := listenEvent{
		Event:    "served",
		Address:  c.RemoteAddr(),
		Messages: stats.MessagesReceived,
		Bytes:    stats.BytesReceived,
	}
	text := fmt.Sprintf("served %s: %d messages, %s", event.Address, event.Messages, console.Bytes(event.Bytes))
	if cause != nil {
		event.Error = cause.Error()
		text += "; " + event.Error
	}
	// Printing can block, and a callback on an inline loop must not.
	s.logging.Go(func() { s.print(s.console.Out, event, text) })
}

func (s *server) fail(err error) (status int) {
	event := listenEvent{Event: "failed", Error: err.Error()}
	s.print(s.console.Err, event, fmt.Sprintf("rdmaloop %s: %v", s.command, err))
	return exitFailed
}

// print prints the event if JSON was asked for, and otherwise writes the text to w.
func (s *server) print(w io.Writer, event listenEvent, text string) {
	s.printing.Lock()
	defer s.printing.Unlock()
	if s.console.JSON {
		_ = s.console.PrintEvent(event) // A closed output is no reason to stop serving.
	} else {
		fmt.Fprintln(w, text)
	}
}

// addressToDial returns the listener's address, with a wildcard replaced by an address that
// another host can reach.
func addressToDial(provider *verbs.Provider, listening netip.AddrPort) string {
	if !listening.Addr().IsUnspecified() {
		return listening.String()
	}
	ports, _ := activePorts(provider) // Without them the user has to fill in the host.
	for _, port := range ports {
		for _, addr := range port.Addrs {
			// The IPv6 wildcard serves both families.
			served := addr.Is4() || listening.Addr().Is6()
			if served && addr.IsGlobalUnicast() {
				return netip.AddrPortFrom(addr, listening.Port()).String()
			}
		}
	}
	return fmt.Sprintf("THIS-HOST:%d", listening.Port())
}

// activePorts returns the ports of all devices that are up. It leaves out any that it cannot query.
func activePorts(provider *verbs.Provider) ([]verbs.PortInfo, error) {
	devices, err := provider.Devices()
	if err != nil {
		return nil, err
	}
	var active []verbs.PortInfo
	for _, device := range devices {
		for i := range device.Info().Ports {
			port, err := device.Port(uint8(i + 1))
			if err == nil && port.State == verbs.PortActive {
				active = append(active, port)
			}
		}
	}
	return active, nil
}
