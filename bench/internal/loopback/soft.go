package loopback

import (
	"context"
	"errors"

	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// softStack is managed connections with the zero Config, on one loop at each end.
type softStack struct{ echo.Mode }

func (s softStack) listen() (string, error) {
	l, err := s.NewLoop(verbs.Soft)
	if err != nil {
		return "", err
	}
	listener, err := qpactor.Listen(l, anyPort, qpactor.Config{}, echo.Handler())
	if err != nil {
		return "", err
	}
	return listener.Addr().String(), nil
}

func (s softStack) dial(address string, callers []*caller) error {
	l, err := s.NewLoop(verbs.Soft)
	if err != nil {
		return err
	}
	for _, caller := range callers {
		if _, err := qpactor.Dial(context.Background(), l, address, qpactor.Config{}, qpactor.Handler{
			OnOpen: func(c *qpactor.Conn) {
				for range caller.inFlight {
					must(c.Send(caller.Next()))
				}
			},
			OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
				if next := caller.answer(m.Data); next != nil {
					must(c.Send(next))
				}
			},
			OnClose: func(_ *qpactor.Conn, err error) { must(errors.Join(errors.New("a connection ended"), err)) },
		}); err != nil {
			return err
		}
	}
	return nil
}
