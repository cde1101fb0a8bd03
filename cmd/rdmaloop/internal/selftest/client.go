package selftest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/session"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// maxUnanswered is the most messages that a check sends before it reads an answer.
const maxUnanswered = 256

// client is one connection to the server, with blocking methods for the checks to call.
type client struct {
	run     *runner
	conn    *session.Conn
	replies chan qpactor.Message
}

func (r *runner) dial(ctx context.Context) (*client, error) {
	cl := &client{run: r, replies: make(chan qpactor.Message, maxUnanswered)}
	config := r.connConfig(slices.Concat([]byte(hello), r.checkID[:]))
	conn, err := service.Dial(ctx, r.loop, r.Address, config, qpactor.Handler{OnMessage: cl.onMessage})
	if err != nil {
		return nil, err
	}
	cl.conn = conn
	return cl, nil
}

func (r *runner) connConfig(privateData []byte) qpactor.Config {
	return qpactor.Config{
		PrivateData:    privateData,
		LocalAddr:      r.From,
		MaxMessageSize: maxMessageSize,
		// The library gives up on a silent peer before the check's own time is up, so that the
		// report has the library's account of what went wrong.
		PeerTimeout: r.Timeout / 2,
	}
}

func (cl *client) onMessage(c *qpactor.Conn, m qpactor.Message) {
	reply := qpactor.Message{Data: bytes.Clone(m.Data), Immediate: m.Immediate, HasImmediate: m.HasImmediate}
	select {
	case cl.replies <- reply:
	default:
		c.Abort(session.ErrUnexpectedMessage)
	}
}

func (cl *client) abort() { cl.conn.Abort(errors.New("the check is over")) }

func (cl *client) close(ctx context.Context) error {
	if err := cl.conn.Shutdown(ctx); err != nil {
		return fmt.Errorf("close: %w", err)
	}
	return nil
}

// receive waits for the server's next message.
func (cl *client) receive(ctx context.Context) (qpactor.Message, error) {
	select {
	case m := <-cl.replies:
		return m, nil
	case <-cl.conn.Ended():
		return qpactor.Message{}, cl.conn.EarlyEnd()
	case <-ctx.Done():
		return qpactor.Message{}, fmt.Errorf("no answer: %w", context.Cause(ctx))
	}
}

// expect waits for the server's next message, and compares it with want.
func (cl *client) expect(ctx context.Context, want []byte) error {
	m, err := cl.receive(ctx)
	if err != nil {
		return err
	}
	return compare(m.Data, want)
}

// echo sends a message, and expects the same bytes back.
func (cl *client) echo(ctx context.Context, message []byte) error {
	if err := cl.conn.SendContext(ctx, message); err != nil {
		return err
	}
	return cl.expect(ctx, message)
}

// ask sends a request that has no argument, and returns the body of the answer.
func (cl *client) ask(ctx context.Context, what request) ([]byte, error) {
	return cl.askWith(ctx, what, 0)
}

// askWith sends a request, and returns the body of the answer.
func (cl *client) askWith(ctx context.Context, what request, argument uint32) ([]byte, error) {
	if err := cl.conn.SendContext(ctx, encodeRequest(what, argument)); err != nil {
		return nil, err
	}
	m, err := cl.receive(ctx)
	if err != nil {
		return nil, err
	}
	if len(m.Data) == 0 {
		return nil, errors.New("the server's answer is empty")
	}
	status, body := m.Data[0], m.Data[1:]
	switch status {
	case answerOK:
		return body, nil
	case answerUnsupported:
		return nil, fmt.Errorf("%w: the server says %.300q", errUnsupported, body)
	default:
		return nil, fmt.Errorf("the server says %.300q", body)
	}
}

// compare returns an error that says where got first differs from want, or nil if it does not.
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
