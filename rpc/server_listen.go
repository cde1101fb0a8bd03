package rpc

import (
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/fallback"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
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
	all, err := s.listenBothWays(address, loops)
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

// listenBothWays returns one or two listeners, RDMA's first.
func (s *Server) listenBothWays(address string, loops []*loop.Loop) ([]*qpactor.Listener, error) {
	listenRDMA := func() (*qpactor.Listener, error) { return s.listenOn(address, loops...) }
	if !differs(s.config.Fallback, loops[0]) {
		ln, err := listenRDMA()
		return []*qpactor.Listener{ln}, err
	}
	var second *qpactor.Listener
	first, err := fallback.Listen(address, listenRDMA, func(first *qpactor.Listener) (err error) {
		switch {
		case first == nil:
			second, err = s.listenOn(address, s.config.Fallback)
		case fallback.OwnsTCPPort(loops[0].Provider(), first):
			// It serves the embedded provider's clients itself.
		default:
			second, err = s.listenOn(first.Addr().String(), s.config.Fallback)
		}
		if err != nil {
			return fmt.Errorf("on ServerConfig.Fallback: %w", err)
		}
		return nil
	})
	return slices.DeleteFunc([]*qpactor.Listener{first, second}, func(ln *qpactor.Listener) bool { return ln == nil }), err
}

func closeAll(listeners []*qpactor.Listener) {
	for _, ln := range listeners {
		_ = ln.Close() // It cannot fail.
	}
}
