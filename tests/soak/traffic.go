package main

import (
	"bytes"
	"encoding/binary"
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

const (
	// window messages of the largest size stay below the high-water mark.
	window    = 32
	largest   = 30 << 10
	frameSize = 8 << 10
	endless   = math.MaxUint32
)

// ending is how a connection is meant to end.
type ending uint8

const (
	clientCloses ending = iota
	clientClosesEarly
	serverCloses
	// goodbye tells the server that the run is over.
	goodbye
	clientAborts
	serverAborts
	clientBreaks
	endings
)

var endingNames = [endings]string{
	"closed by the client", "closed by the client with messages under way", "closed by the server", "to end the run",
	"aborted by the client", "aborted by the server", "broken by a QP error",
}

func (e ending) graceful() bool { return e <= goodbye }

var errPlanned = errors.New("a planned abort")

// plan travels as private data, so that both ends know every byte that is to come.
type plan struct {
	seed   uint64
	count  uint32
	ending ending
}

const planSize = 13

func (p plan) encode() []byte {
	return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(nil, p.seed), p.count), byte(p.ending))
}

func decodePlan(b []byte) (plan, bool) {
	if len(b) != planSize || ending(b[12]) >= endings {
		return plan{}, false
	}
	return plan{binary.BigEndian.Uint64(b), binary.BigEndian.Uint32(b[8:]), ending(b[12])}, true
}

var noise = func() []byte {
	b := make([]byte, 1<<16+largest)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// message is the connection's nth: a stretch of noise whose place and length follow from the seed and n.
func (p plan) message(n uint32) []byte {
	var dice rand.PCG
	dice.Seed(p.seed, uint64(n))
	x := dice.Uint64()
	size := 8 + x>>32%120
	if x>>16%64 == 0 {
		size = 8 + x>>32%(largest-8)
	}
	return noise[x%(1<<16):][:size]
}

// conversation is one end's account of a connection.
type conversation struct {
	plan
	opened    bool
	sent, got uint32
}

// trail is what a connection's device and CM have reported, to explain a failure.
type trail []string

// withTrail makes a handler keep the trail.
func (s *soak) withTrail(h qpactor.Handler) qpactor.Handler {
	note := func(c *qpactor.Conn, what fmt.Stringer) {
		t := qpactor.State[trail](c)
		if text := what.String(); len(*t) == 0 || !strings.HasSuffix((*t)[len(*t)-1], text) {
			*t = append(*t, fmt.Sprintf("%.2fs %s", time.Since(s.born).Seconds(), text))
		}
	}
	// On soft, seeing every completion would cost more than the messages do.
	if s.stack == nil {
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

func explained(c *qpactor.Conn, err error) error {
	if t := *qpactor.State[trail](c); err != nil && len(t) > 0 {
		return fmt.Errorf("%w (%s)", err, strings.Join(t, ", "))
	}
	return err
}

func (s *soak) check(c *qpactor.Conn, v *conversation, data []byte) {
	if want := v.message(v.got); !bytes.Equal(data, want) || v.got >= v.count {
		s.fail(fmt.Errorf("%v, %+v: the next message should have %d bytes that start %x, and has %d that start %x",
			c, *v, len(want), want[:8], len(data), data[:min(len(data), 8)]))
	}
	v.got++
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

// judge checks how a connection ended. The client sends first, so at either end a graceful close leaves sent equal to got.
func (v *conversation) judge(err error) error {
	switch {
	case !v.ending.graceful() && err == nil:
		return fmt.Errorf("%+v: it was cut short, and OnClose got no error", *v)
	case !v.ending.graceful() && v.got < v.harmedAt()-min(v.harmedAt(), window):
		return fmt.Errorf("%+v: it ended before anything had harmed it: %w", *v, err)
	case v.ending.graceful() && err != nil:
		return fmt.Errorf("%+v: %w", *v, err)
	case v.ending.graceful() && (v.got != v.sent || v.count != endless && v.got != v.count):
		return fmt.Errorf("%+v: it closed cleanly, and messages are missing", *v)
	}
	return nil
}

func (p plan) harmedAt() uint32 { return (p.count + 1) / 2 }

func (s *soak) serverHandler() qpactor.Handler {
	return s.withTrail(qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			v := qpactor.State[conversation](c)
			if v.plan, v.opened = decodePlan(c.PrivateData()); !v.opened {
				s.fail(fmt.Errorf("%v: %q is no plan", c, c.PrivateData()))
			}
		},
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			v := qpactor.State[conversation](c)
			s.check(c, v, m.Data)
			s.send(c, v, m.Data)
			if v.ending == serverAborts && v.got == v.harmedAt() {
				c.Abort(errPlanned)
			} else if v.ending == serverCloses && v.got == v.count {
				_ = c.Close()
			}
		},
		OnClose: func(c *qpactor.Conn, err error) {
			// Whether a dial may fail is for its client to say.
			v := qpactor.State[conversation](c)
			if !v.opened {
				return
			}
			if err := v.judge(explained(c, err)); err != nil {
				s.fail(fmt.Errorf("server: %w", err))
			}
			if s.stack == nil {
				s.ended[v.ending].Add(1)
			}
			if v.ending == goodbye {
				s.over.Store(true)
			}
		},
	})
}

func (s *soak) clientHandler(p plan, done chan<- error) qpactor.Handler {
	v, closed := &conversation{plan: p, opened: true}, false
	sendMore := func(c *qpactor.Conn) {
		for n := window - (v.sent - v.got); n > 0 && v.sent < v.count && !closed; n-- {
			s.send(c, v, v.message(v.sent))
		}
		if v.ending == clientClosesEarly && (v.sent == v.count || v.count == endless && s.over.Load()) ||
			(v.ending == clientCloses || v.ending == goodbye) && v.got == v.count {
			closed = true
			_ = c.Close()
		}
	}
	return s.withTrail(qpactor.Handler{
		OnOpen: sendMore,
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			s.check(c, v, m.Data)
			sendMore(c)
			if v.got == v.harmedAt() && v.ending == clientAborts {
				c.Abort(errPlanned)
			} else if v.got == v.harmedAt() && v.ending == clientBreaks {
				if err := rdmatest.Break(c); err != nil {
					s.fail(err)
				}
			}
		},
		OnClose: func(c *qpactor.Conn, err error) { done <- v.judge(explained(c, err)) },
	})
}

func (s *soak) runClient(l *loop.Loop, dice *rand.Rand, stream bool) {
	choices := []ending{clientCloses, clientCloses, clientClosesEarly, serverCloses, clientAborts, serverAborts}
	if s.stack != nil {
		choices = append(choices, clientBreaks)
	}
	for !s.over.Load() && s.ctx.Err() == nil {
		p := plan{dice.Uint64(), 1 + dice.Uint32N(3*window), choices[dice.IntN(len(choices))]}
		if stream {
			p.count, p.ending = endless, clientClosesEarly
		}
		if err := s.converse(l, p); err != nil {
			s.fail(fmt.Errorf("client: %w", err))
		}
	}
}

// converse takes one connection through its plan. A dial that fails from an injected error is repeated.
func (s *soak) converse(l *loop.Loop, p plan) error {
	config := qpactor.Config{PrivateData: p.encode(), RecvSize: frameSize}
	if p.seed%4 == 0 {
		config.SharedRecvDepth = -1
	}
	if s.stack != nil {
		// A closed socket keeps its port for a minute, and one address has too few.
		config.LocalAddr = netip.AddrFrom4([4]byte{127, 1, byte(p.seed >> 8), 1 + byte(p.seed>>16)%250})
	}
	done := make(chan error, 1)
	c, err := qpactor.Dial(s.ctx, l, s.dial, config, s.clientHandler(p, done))
	for err != nil && s.ctx.Err() == nil && s.stack != nil && s.failedDials.Add(1) <= s.injected.Load() {
		c, err = qpactor.Dial(s.ctx, l, s.dial, config, s.clientHandler(p, done))
	}
	if err != nil {
		return err
	}

	for heard := uint64(math.MaxUint64); ; {
		select {
		case err := <-done:
			s.ended[p.ending].Add(1)
			return err
		case <-s.ctx.Done():
			return nil
		case <-time.After(patience):
		}
		stats := c.Stats()
		if stats.MessagesReceived == heard {
			return fmt.Errorf("%v, %+v: it hangs: %+v", c, p, stats)
		}
		heard = stats.MessagesReceived
	}
}

// awaitServer gives a server on another host time to start.
func (s *soak) awaitServer(l *loop.Loop) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(200 * time.Millisecond) {
		err := s.converse(l, plan{seed: 1, count: 1, ending: clientCloses})
		if !errors.Is(err, cmevents.ErrNoListener) && !errors.Is(err, cmevents.ErrUnreachable) || time.Now().After(deadline) {
			return err
		}
	}
}
