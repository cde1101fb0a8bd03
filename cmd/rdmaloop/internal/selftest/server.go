package selftest

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// maxResources limits the regions, endpoints and groups that the server has open at once, because
// each of them takes registered memory.
const maxResources = 16

// Listen serves runs at address. The loop must not be inline.
func Listen(l *loop.Loop, address string) (*qpactor.Listener, error) {
	return qpactor.Listen(l, address, serverConfig(), newServer().handler())
}

func serverConfig() qpactor.Config {
	return qpactor.Config{MaxMessageSize: maxMessageSize, MaxConns: 2 * MaxConnections}
}

// server is the state that a listener's connections share.
type server struct {
	mu sync.Mutex
	// tallies has an entry for each check that has a connection open.
	tallies map[checkID]*tally
	// resources counts the connections that have hasResource set.
	resources int
}

func newServer() *server { return &server{tallies: map[checkID]*tally{}} }

func (s *server) handler() qpactor.Handler {
	return qpactor.Handler{
		OnRequest: s.onRequest,
		OnMessage: s.onMessage,
		OnWriteImmediate: func(c *qpactor.Conn, w qpactor.WriteNotice) {
			abortOn(c, c.Send(writeNotice(w.Immediate, w.Length)))
		},
		OnClose: s.onClose,
	}
}

func abortOn(c *qpactor.Conn, err error) {
	if err != nil {
		c.Abort(err)
	}
}

func (s *server) onRequest(r *qpactor.Request) {
	rest, ok := bytes.CutPrefix(r.PrivateData(), []byte(hello))
	if !ok || len(rest) != len(checkID{}) {
		_ = r.Reject([]byte(refusal)) // Reject fails only if the client has given up.
		return
	}
	id := checkID(rest)
	c, err := r.Accept([]byte(hello))
	if err != nil {
		return
	}
	qpactor.State[serverConn](c).checkID = id
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tallies[id] == nil {
		s.tallies[id] = new(tally)
	}
	s.tallies[id].Open++
}

func (s *server) onClose(c *qpactor.Conn, cause error) {
	sc := qpactor.State[serverConn](c)
	sc.closeResource()
	s.mu.Lock()
	defer s.mu.Unlock()
	if sc.hasResource {
		s.resources--
	}
	t := s.tallies[sc.checkID]
	if cause == nil {
		t.Clean++
	} else {
		t.Broken++
		if !errors.Is(cause, qpactor.ErrReset) {
			t.OtherCause = cause.Error()
		}
	}
	t.Open--
	if t.Open == 0 {
		delete(s.tallies, sc.checkID)
	}
}

func (s *server) onMessage(c *qpactor.Conn, m qpactor.Message) {
	abortOn(c, s.serve(c, m))
}

func (s *server) serve(c *qpactor.Conn, m qpactor.Message) error {
	switch {
	case m.HasImmediate:
		return c.SendImmediate(m.Data, m.Immediate)
	case len(m.Data) == 0 || request(m.Data[0]) == askEcho:
		return c.Send(m.Data)
	case request(m.Data[0]) == askClose:
		return c.Close()
	case len(m.Data) != requestSize:
		return errors.New("the client sent a malformed request")
	default:
		argument := binary.BigEndian.Uint32(m.Data[argumentOffset:])
		body, err := s.answer(c, request(m.Data[0]), argument)
		return c.Send(encodeAnswer(body, err))
	}
}

func encodeAnswer(body []byte, err error) []byte {
	switch {
	case err == nil:
		return append([]byte{answerOK}, body...)
	case errors.Is(err, errors.ErrUnsupported):
		return append([]byte{answerUnsupported}, err.Error()...)
	default:
		return append([]byte{answerFailed}, err.Error()...)
	}
}

func (s *server) answer(c *qpactor.Conn, asked request, argument uint32) ([]byte, error) {
	sc := qpactor.State[serverConn](c)
	switch {
	case asked == askPeer:
		return json.Marshal(describeLocal(c))
	case asked == askTally:
		s.mu.Lock()
		defer s.mu.Unlock()
		return json.Marshal(s.tallies[sc.checkID])
	case asked == askChecksum && sc.region != nil:
		return checksum(sc.region.Bytes()[:min(argument, regionSize)]), nil
	case asked == askRegion:
		return s.openResource(c, sc.exposeRegion)
	case asked == askEndpoint:
		return s.openResource(c, sc.openEndpoint)
	case asked == askGroup:
		return s.openResource(c, sc.joinGroup)
	default:
		return nil, fmt.Errorf("request %q is unknown, or out of turn", byte(asked))
	}
}

// openResource calls open, unless the connection already has a resource or the server has too many.
func (s *server) openResource(c *qpactor.Conn, open func(*qpactor.Conn) ([]byte, error)) ([]byte, error) {
	if !s.reserveResource(qpactor.State[serverConn](c)) {
		return nil, fmt.Errorf("the server gives one region, endpoint or group to each of at most %d connections; "+
			"try again later", maxResources)
	}
	return open(c)
}

func (s *server) reserveResource(sc *serverConn) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sc.hasResource || s.resources >= maxResources {
		return false
	}
	sc.hasResource = true
	s.resources++
	return true
}
