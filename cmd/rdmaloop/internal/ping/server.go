package ping

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const maxClients = 64

// serverConn is the server's state for one connection.
type serverConn struct {
	// streamed counts the bytes in messages of kindStream.
	streamed uint64
}

// Listen answers pings at address. Unless onClose is nil, it is each connection's OnClose.
func Listen(l *loop.Loop, address string, onClose func(*qpactor.Conn, error)) (*qpactor.Listener, error) {
	config := qpactor.Config{MaxMessageSize: MaxMessageSize, MaxConns: maxClients}
	return qpactor.Listen(l, address, config, qpactor.Handler{
		OnRequest: admit,
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if err := answer(c, m.Data); err != nil {
				c.Abort(err)
			}
		},
		OnClose: onClose,
	})
}

// admit accepts a ping client. The library rejects any request that is left unanswered.
func admit(r *qpactor.Request) {
	if string(r.PrivateData()) == hello {
		_, _ = r.Accept([]byte(hello)) // Accept fails only if the client has given up.
	}
}

func answer(c *qpactor.Conn, message []byte) error {
	if len(message) == 0 {
		return errors.New("the client sent an empty message")
	}
	switch message[0] {
	case kindEcho:
		return c.Send(message)
	case kindStream:
		qpactor.State[serverConn](c).streamed += uint64(len(message))
		return nil
	case kindTotal:
		return c.Send(encodeTotal(qpactor.State[serverConn](c).streamed))
	default:
		return fmt.Errorf("the client sent a message of unknown kind %q", message[0])
	}
}
