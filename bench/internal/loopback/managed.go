package loopback

import (
	"context"
	"errors"

	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// managedStack is managed connections with the zero Config, on one loop at each end.
type managedStack struct{ job }

func (s managedStack) listen(on string) (string, error) {
	l, err := s.NewLoop(s.Provider)
	if err != nil {
		return "", err
	}
	listener, err := qpactor.Listen(l, on, qpactor.Config{}, echo.Handler())
	if err != nil {
		return "", err
	}
	return listener.Addr().String(), nil
}

func (s managedStack) dial(address string, callers []*caller) error {
	l, err := s.NewLoop(s.Provider)
	if err != nil {
		return err
	}
	for _, caller := range callers {
		handler := sendFromCallbacks(caller)
		if s.Stack != callbacks {
			handler = sendFromGoroutine(caller, s.Stack == polled)
		}
		handler.OnClose = func(_ *qpactor.Conn, err error) { must(errors.Join(errors.New("a connection ended"), err)) }
		if _, err := qpactor.Dial(context.Background(), l, address, qpactor.Config{}, handler); err != nil {
			return err
		}
	}
	return nil
}

func sendFromCallbacks(caller *caller) qpactor.Handler {
	return qpactor.Handler{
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
	}
}

func sendFromGoroutine(caller *caller, poll bool) qpactor.Handler {
	var reply []byte
	arrived := make(chan struct{}, 1)
	return qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			go func() {
				for next := caller.Next(); next != nil; next = caller.answer(reply) {
					must(c.Send(next))
					if poll {
						c.Poll()
					}
					<-arrived
				}
			}()
		},
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
			reply = append(reply[:0], m.Data...)
			arrived <- struct{}{}
		},
	}
}
