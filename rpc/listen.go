package rpc

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Listen serves at "host:port", which is read as in [qpactor.Listen], and returns at
// once. The listener has the address, and tells if its device goes. The server closes it.
func (s *Server) Listen(l *loop.Loop, address string) (*qpactor.Listener, error) {
	return s.listen(address, l)
}

// ListenGroup is [Server.Listen] with the clients dealt in turn to the group's loops.
func (s *Server) ListenGroup(g *loop.Group, address string) (*qpactor.Listener, error) {
	return s.listen(address, g.Loops()...)
}

// loopTurns deals a listener's clients to its loops. qpactor.ListenGroup would count
// their bulk connections as turns too. The server's lock guards it.
type loopTurns struct {
	loops []*loop.Loop
	dealt int
}

func (t *loopTurns) next() *loop.Loop {
	t.dealt++
	return t.loops[(t.dealt-1)%len(t.loops)]
}

func (s *Server) listenOn(address string, loops ...*loop.Loop) (*qpactor.Listener, error) {
	return qpactor.Listen(loops[0], address, s.config.Conn, s.connHandler(&loopTurns{loops: loops}))
}

func (s *Server) listen(address string, loops ...*loop.Loop) (*qpactor.Listener, error) {
	// A port that RDMA picks can be taken on TCP.
	const portTries = 16
	all, err := s.listenBothWays(address, loops)
	for try := 1; try < portTries && errors.Is(err, syscall.EADDRINUSE) && strings.HasSuffix(address, ":0"); try++ {
		all, err = s.listenBothWays(address, loops)
	}
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leaving {
		closeAll(all)
		return nil, &qpactor.Error{Op: "listen", Addr: all[0].Addr(), Err: ErrClosed}
	}
	s.listeners = append(s.listeners, all...)
	return all[0], nil
}

func (s *Server) listenBothWays(address string, loops []*loop.Loop) ([]*qpactor.Listener, error) {
	ln, err := s.listenOn(address, loops...)
	switch l, fallback := loops[0], s.config.Fallback; {
	case !differs(fallback, l):
	case errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EADDRINUSE):
		// No device has that address.
		ln, err = s.listenOn(address, fallback)
	case err == nil && !speaksIWARP(l, ln):
		second, err := s.listenOn(ln.Addr().String(), fallback)
		if err != nil {
			_ = ln.Close()
			return nil, fmt.Errorf("on ServerConfig.Fallback: %w", err)
		}
		return []*qpactor.Listener{ln, second}, nil
	}
	return []*qpactor.Listener{ln}, err
}

// speaksIWARP reports whether ln owns its TCP port, and so already serves the embedded provider's clients.
func speaksIWARP(l *loop.Loop, ln *qpactor.Listener) bool {
	devices := []*verbs.Device{ln.ID().Device()}
	if devices[0] == nil {
		devices, _ = l.Provider().Devices()
	}
	return slices.ContainsFunc(devices, func(d *verbs.Device) bool { return d.Info().Transport == verbs.TransportIWARP })
}

func closeAll(listeners []*qpactor.Listener) {
	for _, ln := range listeners {
		_ = ln.Close() // It cannot fail.
	}
}
