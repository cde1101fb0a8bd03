package main

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmatest"
	"github.com/rdmaloop/rdmaloop/verbs"
)

var errPlanned = errors.New("a planned abort")

// conversation is one end's record of a connection.
type conversation struct {
	plan
	opened bool
	// sent and received count messages.
	sent, received uint32
}

// trail is what a connection's device and CM have reported, to explain a failure.
type trail []string

// withTrail adds callbacks to a handler that keep each connection's trail.
func (s *soak) withTrail(h qpactor.Handler) qpactor.Handler {
	note := func(c *qpactor.Conn, what fmt.Stringer) {
		t := qpactor.State[trail](c)
		text := what.String()
		repeatsLast := len(*t) > 0 && strings.HasSuffix((*t)[len(*t)-1], text)
		if !repeatsLast {
			*t = append(*t, fmt.Sprintf("%.2fs %s", time.Since(s.started).Seconds(), text))
		}
	}
	// On the embedded provider, seeing every completion would cost more than the messages do.
	if s.faults == nil {
		h.OnCMEvent = func(c *qpactor.Conn, e cmevents.Event) { note(c, e.Type) }
		h.OnAsyncEvent = func(c *qpactor.Conn, e verbs.AsyncEvent) { note(c, e.Type) }
		h.OnCompletion = func(c *qpactor.Conn, wc verbs.Completion) {
			if wc.Status != verbs.StatusSuccess {
				note(c, wc.Status)
			}
		}
	}
	return h
}

// explained adds the connection's trail to err, unless err is nil.
func explained(c *qpactor.Conn, err error) error {
	if t := *qpactor.State[trail](c); err != nil && len(t) > 0 {
		return fmt.Errorf("%w (%s)", err, strings.Join(t, ", "))
	}
	return err
}

// check fails the run unless data is the next message of the plan.
func (s *soak) check(c *qpactor.Conn, v *conversation, data []byte) {
	if want := v.message(v.received); !bytes.Equal(data, want) || v.received >= v.count {
		s.fail(fmt.Errorf("%v, %+v: the next message should have %d bytes that start %x, and has %d that start %x",
			c, *v, len(want), want[:8], len(data), data[:min(len(data), 8)]))
	}
	v.received++
	s.checked.Add(1)
	s.bytes.Add(uint64(len(data)))
	if len(data) > frameSize {
		s.multiFrame.Add(1)
	}
}

func (s *soak) send(c *qpactor.Conn, v *conversation, data []byte) {
	if err := c.Send(data); err == nil {
		v.sent++
	} else if v.ending.graceful() {
		s.fail(fmt.Errorf("%+v: %w", *v, err))
	}
}

// judge returns an error unless the connection ended as planned. err is what its OnClose got.
func (v *conversation) judge(err error) error {
	if v.ending.graceful() {
		return v.judgeGraceful(err)
	}
	if err == nil {
		return fmt.Errorf("%+v: it was cut short, and OnClose got no error", *v)
	}
	// Up to a window of messages may have been in flight when the connection was cut off.
	fewestExpected := v.cutOffAt() - min(v.cutOffAt(), window)
	if v.received < fewestExpected {
		return fmt.Errorf("%+v: it ended before anything had harmed it: %w", *v, err)
	}
	return nil
}

func (v *conversation) judgeGraceful(err error) error {
	if err != nil {
		return fmt.Errorf("%+v: %w", *v, err)
	}
	// The server echoes every message, so at either end as many were sent as received.
	allEchoed := v.received == v.sent
	allOfPlan := v.count == endless || v.received == v.count
	if !allEchoed || !allOfPlan {
		return fmt.Errorf("%+v: it closed cleanly, and messages are missing", *v)
	}
	return nil
}

func (s *soak) serverHandler() qpactor.Handler {
	return s.withTrail(qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			v := qpactor.State[conversation](c)
			v.plan, v.opened = decodePlan(c.PrivateData())
			if !v.opened {
				s.fail(fmt.Errorf("%v: %q is no plan", c, c.PrivateData()))
			}
		},
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			v := qpactor.State[conversation](c)
			s.check(c, v, m.Data)
			s.send(c, v, m.Data)
			if v.ending == serverAborts && v.received == v.cutOffAt() {
				c.Abort(errPlanned)
			} else if v.ending == serverCloses && v.received == v.count {
				_ = c.Close()
			}
		},
		OnClose: func(c *qpactor.Conn, err error) {
			v := qpactor.State[conversation](c)
			if !v.opened {
				// The dial has failed, and the client judges whether it was allowed to.
				return
			}
			if err := v.judge(explained(c, err)); err != nil {
				s.fail(fmt.Errorf("server: %w", err))
			}
			if s.faults == nil {
				s.countEnd(c, v.ending)
			}
			if v.ending == goodbye {
				s.stopping.Store(true)
			}
		},
	})
}

func (s *soak) countEnd(c *qpactor.Conn, e ending) {
	s.ended[e].Add(1)
	if c.Stats().Carrier == verbs.CarrierSharedMemory {
		s.shared.Add(1)
	}
}

// clientShouldClose reports whether the plan has reached the point where the client closes.
func (s *soak) clientShouldClose(v *conversation) bool {
	switch v.ending {
	case clientClosesEarly:
		return v.sent == v.count || (v.count == endless && s.stopping.Load())
	case clientCloses, goodbye:
		return v.received == v.count
	default:
		return false
	}
}

// clientHandler follows a plan, and sends its verdict on the connection to done.
func (s *soak) clientHandler(p plan, done chan<- error) qpactor.Handler {
	v := &conversation{plan: p, opened: true}
	closed := false
	sendMore := func(c *qpactor.Conn) {
		inFlight := v.sent - v.received
		for room := window - inFlight; room > 0 && v.sent < v.count && !closed; room-- {
			s.send(c, v, v.message(v.sent))
		}
		if s.clientShouldClose(v) {
			closed = true
			_ = c.Close()
		}
	}
	return s.withTrail(qpactor.Handler{
		OnOpen: sendMore,
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			s.check(c, v, m.Data)
			sendMore(c)
			if v.received == v.cutOffAt() && v.ending == clientAborts {
				c.Abort(errPlanned)
			} else if v.received == v.cutOffAt() && v.ending == clientBreaks {
				if err := rdmatest.Break(c); err != nil {
					s.fail(err)
				}
			}
		},
		OnClose: func(c *qpactor.Conn, err error) { done <- v.judge(explained(c, err)) },
	})
}

// runClient makes one connection after another until the run is over. A stream's connection stays
// open until then, and the others follow short random plans.
func (s *soak) runClient(l *loop.Loop, rng *rand.Rand, stream bool) {
	choices := []ending{clientCloses, clientCloses, clientClosesEarly, serverCloses, clientAborts, serverAborts}
	if s.faults != nil {
		choices = append(choices, clientBreaks)
	}
	for !s.stopping.Load() && s.ctx.Err() == nil {
		p := plan{
			seed:   rng.Uint64(),
			count:  1 + rng.Uint32N(3*window),
			ending: choices[rng.IntN(len(choices))],
		}
		if stream {
			p.count = endless
			p.ending = clientClosesEarly
		}
		if err := s.converse(l, p); err != nil {
			s.fail(fmt.Errorf("client: %w", err))
		}
	}
}

// dialPlan opens a connection that follows p. It repeats a dial that fails from an injected error.
func (s *soak) dialPlan(l *loop.Loop, p plan, done chan<- error) (*qpactor.Conn, error) {
	config := qpactor.Config{PrivateData: p.encode(), RecvSize: frameSize}
	if p.seed%4 == 0 {
		// A quarter of the connections have a receive queue of their own.
		config.SharedRecvDepth = -1
	}
	if s.faults != nil {
		// A closed socket keeps its port for a minute, and one address has too few.
		config.LocalAddr = netip.AddrFrom4([4]byte{127, 1, byte(p.seed >> 8), 1 + byte(p.seed>>16)%250})
	}
	for {
		c, err := qpactor.Dial(s.ctx, l, s.dial, config, s.clientHandler(p, done))
		if err == nil || s.ctx.Err() != nil || s.faults == nil {
			return c, err
		}
		// Each injected error excuses one failed dial.
		if s.failedDials.Add(1) > s.injected.Load() {
			return nil, err
		}
	}
}

// converse takes one connection through its plan, and fails if it ends otherwise or hangs.
func (s *soak) converse(l *loop.Loop, p plan) error {
	done := make(chan error, 1)
	c, err := s.dialPlan(l, p, done)
	if err != nil {
		return err
	}

	lastReceived := uint64(math.MaxUint64)
	for {
		select {
		case err := <-done:
			s.countEnd(c, p.ending)
			return err
		case <-s.ctx.Done():
			return nil
		case <-time.After(hangTimeout):
		}
		stats := c.Stats()
		if stats.MessagesReceived == lastReceived {
			return fmt.Errorf("%v, %+v: it hangs: %+v", c, p, stats)
		}
		lastReceived = stats.MessagesReceived
	}
}

// awaitServer gives a server on another host time to start.
func (s *soak) awaitServer(l *loop.Loop) error {
	deadline := time.Now().Add(hangTimeout)
	for {
		err := s.converse(l, plan{seed: 1, count: 1, ending: clientCloses})
		notThereYet := errors.Is(err, cmevents.ErrNoListener) || errors.Is(err, cmevents.ErrUnreachable)
		if !notThereYet || time.Now().After(deadline) {
			return err
		}
		time.Sleep(200 * time.Millisecond)
	}
}
