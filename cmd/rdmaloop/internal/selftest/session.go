package selftest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// window is the most messages that a check leaves unanswered.
const window = 256

var errNotSelftest = errors.New(`what listens there is not "rdmaloop selftest --listen" of a matching version`)

// session is the client's end of a connection, for one goroutine to use.
type session struct {
	*client
	conn    *qpactor.Conn
	replies chan qpactor.Message
	// closed is closed after cause is set.
	closed chan struct{}
	cause  error
}

func (cl *client) config(privateData []byte) qpactor.Config {
	// A peer is given up in time for the library's own account of why to be reported.
	return qpactor.Config{
		PrivateData: privateData, LocalAddr: cl.From, MaxMessageSize: largestMessage, HandshakeTimeout: -1, PeerTimeout: cl.Timeout / 2,
	}
}

func (cl *client) dial(ctx context.Context) (*session, error) {
	s := &session{client: cl, replies: make(chan qpactor.Message, window), closed: make(chan struct{})}
	var err error
	s.conn, err = qpactor.Dial(ctx, cl.loop, cl.Address, cl.config(slices.Concat([]byte(hello), cl.id[:])), qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			select {
			case s.replies <- qpactor.Message{Data: bytes.Clone(m.Data), Immediate: m.Immediate, HasImmediate: m.HasImmediate}:
			default:
				c.Abort(errors.New("the server sent messages that nobody asked for"))
			}
		},
		OnClose: func(_ *qpactor.Conn, err error) {
			s.cause = err
			close(s.closed)
		},
	})
	rejection, rejected := errors.AsType[*cmevents.RejectError](err)
	switch {
	case errors.Is(err, cmevents.ErrNoListener):
		return nil, fmt.Errorf(`%w; start "rdmaloop selftest --listen" there`, err)
	case rejected && !rejection.Unexplained(), errors.Is(err, qpactor.ErrNotManaged):
		return nil, fmt.Errorf("%w; probably %w", err, errNotSelftest)
	case err != nil:
		return nil, err
	case string(s.conn.PrivateData()) != hello:
		s.abort()
		return nil, errNotSelftest
	}
	return s, nil
}

func (s *session) abort() { s.conn.Abort(errors.New("the check is over")) }

func (s *session) close(ctx context.Context) error {
	err := s.conn.Close()
	if err == nil {
		err = s.ending(ctx)
	}
	if err != nil {
		return fmt.Errorf("close: %w", err)
	}
	return nil
}

// ending waits for the connection's end, and returns its cause.
func (s *session) ending(ctx context.Context) error {
	select {
	case <-s.closed:
		return s.cause
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (s *session) receive(ctx context.Context) (qpactor.Message, error) {
	select {
	case m := <-s.replies:
		return m, nil
	case <-s.closed:
		if s.cause == nil {
			return qpactor.Message{}, errors.New("the server closed the connection; was it stopped?")
		}
		return qpactor.Message{}, s.cause
	case <-ctx.Done():
		return qpactor.Message{}, fmt.Errorf("no answer: %w", context.Cause(ctx))
	}
}

func (s *session) expect(ctx context.Context, want []byte) error {
	m, err := s.receive(ctx)
	if err != nil {
		return err
	}
	return compare(m.Data, want)
}

func (s *session) echo(ctx context.Context, message []byte) error {
	if err := s.conn.SendContext(ctx, message); err != nil {
		return err
	}
	return s.expect(ctx, message)
}

func (s *session) ask(ctx context.Context, what request) ([]byte, error) {
	return s.askWith(ctx, what, 0)
}

func (s *session) askWith(ctx context.Context, what request, argument uint32) ([]byte, error) {
	if err := s.conn.SendContext(ctx, binary.BigEndian.AppendUint32([]byte{0: byte(what), 3: 0}, argument)); err != nil {
		return nil, err
	}
	m, err := s.receive(ctx)
	switch {
	case err != nil:
		return nil, err
	case len(m.Data) == 0:
		return nil, errors.New("the server's answer is empty")
	case m.Data[0] == answerOK:
		return m.Data[1:], nil
	case m.Data[0] == answerUnsupported:
		return nil, fmt.Errorf("%w: the server says %.300q", errLacking, m.Data[1:])
	default:
		return nil, fmt.Errorf("the server says %.300q", m.Data[1:])
	}
}

func compare(got, want []byte) error {
	if len(got) != len(want) {
		return fmt.Errorf("%d bytes came in place of %d", len(got), len(want))
	}
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	return fmt.Errorf("wrong bytes from offset %d: %.8x in place of %.8x", at, got[at:], want[at:])
}

func echoRequest(size int, seed uint64) []byte {
	message := pattern(size, seed)
	if size > 0 {
		message[0] = byte(askEcho)
	}
	return message
}
