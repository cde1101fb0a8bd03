package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const redrawEvery = 100 * time.Millisecond

var errNotPing = errors.New(`what listens there is not "rdmaloop ping --listen" of a matching version`)

// session is the dialling end of a ping. Its measurements run in callbacks, so
// that they include no hand-off to another goroutine.
type session struct {
	conn    *qpactor.Conn
	timeout time.Duration
	// Only callbacks touch these two.
	onReply    func(data []byte)
	onWritable func()

	// finished says that a measurement is over. closed is closed after cause is set.
	finished, closed chan struct{}
	cause            error
}

func connect(ctx context.Context, l *loop.Loop, address string, timeout time.Duration) (*session, error) {
	s := &session{timeout: timeout, finished: make(chan struct{}, 1), closed: make(chan struct{})}
	s.rest()
	config := qpactor.Config{PrivateData: []byte(pingHello), MaxMessageSize: largestPing, HandshakeTimeout: -1, CloseTimeout: timeout}
	ctx, cancel := withTimeout(ctx, timeout)
	defer cancel()
	var err error
	s.conn, err = qpactor.Dial(ctx, l, address, config, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if s.onReply == nil {
				c.Abort(errors.New("the responder sent a message that nobody asked for"))
				return
			}
			s.onReply(m.Data)
		},
		OnWritable: func(*qpactor.Conn) { s.onWritable() },
		OnClose: func(_ *qpactor.Conn, err error) {
			s.cause = err
			close(s.closed)
		},
	})
	rejection, rejected := errors.AsType[*cmevents.RejectError](err)
	switch {
	case errors.Is(err, cmevents.ErrNoListener):
		return nil, fmt.Errorf(`%s; start "rdmaloop ping --listen" there`, causeIn(err))
	case rejected && !rejection.Unexplained(), errors.Is(err, qpactor.ErrNotManaged):
		return nil, fmt.Errorf("%s; probably %w", causeIn(err), errNotPing)
	case err != nil:
		return nil, err
	case string(s.conn.PrivateData()) != pingHello:
		s.conn.Abort(errNotPing)
		return nil, errNotPing
	}
	return s, nil
}

func withTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("waited %v", timeout))
}

func (s *session) rest() { s.onReply, s.onWritable = nil, func() {} }

func (s *session) finish() {
	s.rest()
	s.finished <- struct{}{}
}

func (s *session) send(data []byte) {
	if err := s.conn.Send(data); err != nil {
		s.conn.Abort(err)
	}
}

// measure runs start as a callback, and waits until finish is called. When it
// returns, no callback of that measurement runs any more.
func (s *session) measure(ctx context.Context, start func(), tick func(qpactor.ConnStats)) error {
	_ = s.conn.Do(start) // If the connection is ending, closed tells why.
	ticker := time.NewTicker(redrawEvery)
	defer ticker.Stop()
	var moved uint64
	for lastMoved := time.Now(); ; {
		select {
		case <-s.finished:
			return nil
		case <-s.closed:
			if s.cause == nil {
				return errors.New("the responder closed the connection; was it stopped?")
			}
			return s.cause
		case <-ctx.Done():
			return s.giveUp(context.Cause(ctx))
		case <-ticker.C:
		}
		stats := s.conn.Stats()
		if now := stats.MessagesSent + stats.MessagesReceived; now != moved {
			moved, lastMoved = now, time.Now()
		} else if time.Since(lastMoved) >= s.timeout {
			return s.giveUp(fmt.Errorf("no answer for %v; is the responder stopped, or the link down? "+
				"If only large messages fail, compare the MTUs along the path", s.timeout))
		}
		tick(stats)
	}
}

func (s *session) giveUp(cause error) error {
	s.conn.Abort(cause)
	<-s.closed
	return cause
}

// roundTrips echoes one message at a time, until it has count times or limit has passed. After an error it returns those so far.
func (s *session) roundTrips(ctx context.Context, size, count int, limit time.Duration, tick func(qpactor.ConnStats)) ([]time.Duration, error) {
	message := make([]byte, size)
	for i := range message {
		message[i] = byte(i % 251)
	}
	message[0] = kindEcho
	var times []time.Duration
	var began, sent time.Time
	next := func() {
		if size > 1 {
			message[size-1]++
		}
		sent = time.Now()
		s.send(message)
	}
	err := s.measure(ctx, func() {
		s.onReply = func(reply []byte) {
			now := time.Now()
			if !bytes.Equal(reply, message) {
				s.conn.Abort(fmt.Errorf("echo %d differs from what was sent", len(times)+1))
			} else if times = append(times, now.Sub(sent)); len(times) == count || now.Sub(began) >= limit {
				s.finish()
			} else {
				next()
			}
		}
		began = time.Now()
		next()
	}, tick)
	return times, err
}

// stream sends for limit, and stops the clock when the responder has confirmed every byte.
func (s *session) stream(ctx context.Context, size int, limit time.Duration, tick func(qpactor.ConnStats)) (sent uint64, took time.Duration, err error) {
	message := bytes.Repeat([]byte{kindSink}, size)
	var began time.Time
	fill := func() {
		var err error
		for err == nil && (sent == 0 || time.Since(began) < limit) {
			if err = s.conn.Send(message); err == nil {
				sent += uint64(size)
			}
		}
		if err == nil {
			err = s.conn.Send([]byte{kindTotal})
		}
		if err == nil {
			s.onWritable = func() {}
		} else if !errors.Is(err, qpactor.ErrWouldBlock) {
			s.conn.Abort(err)
		}
	}
	err = s.measure(ctx, func() {
		s.onWritable, s.onReply = fill, func(reply []byte) {
			if took = time.Since(began); bytes.Equal(reply, binary.BigEndian.AppendUint64(nil, sent)) {
				s.finish()
			} else {
				s.conn.Abort(fmt.Errorf("the responder did not confirm the %d bytes that were sent", sent))
			}
		}
		began = time.Now()
		fill()
	}, tick)
	return sent, took, err
}

func (s *session) close() error {
	err := s.conn.Close()
	<-s.closed
	return errors.Join(err, s.cause)
}

func noTick(qpactor.ConnStats) {}
