package loopback

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// contender is an echo server and its client. Both run until the process ends.
type contender interface {
	listen(on string) (address string, err error)
	// dial opens a connection for each caller, sends its first messages, and feeds it the echoes.
	dial(address string, callers []*caller) error
}

func (j job) contender() contender {
	return map[stack]contender{
		standard: tcp, streams: rdma, gnetTCP: gnetStack{}, grpcOverTCP: grpcStack{tcp}, grpcOverRDMA: grpcStack{rdma},
		callbacks: managedStack{j}, requests: managedStack{j}, polled: managedStack{j},
	}[j.Stack]
}

func serve(j job, parent child.Pipe) error {
	address, err := j.contender().listen(net.JoinHostPort(j.Host, "0"))
	if err != nil {
		return err
	}
	if err := parent.Write(address); err != nil {
		return err
	}
	if parent.Read(new(bool)) != nil {
		return nil // the client has failed, and says why
	}
	stopProfile, err := j.StartProfile("-server")
	if err != nil {
		return err
	}
	before := measure.Used()
	time.Sleep(j.Length)
	used := measure.Used().Since(before)
	if err := errors.Join(stopProfile(), parent.Write(report{Usage: used})); err != nil {
		return err
	}
	parent.AwaitEnd()
	return nil
}

type phase struct{ measuring, stopping atomic.Bool }

// caller is one connection's client, the same for every contender: each echo is
// checked, and answered with the next message.
type caller struct {
	echo.Stream
	*phase
	inFlight int
	// roundTrips is nil unless the caller times its messages.
	roundTrips []time.Duration
	lastEcho   time.Time
}

// answer returns the message to send for an echo, or nil once the turn is ending.
func (c *caller) answer(data []byte) (next []byte) {
	must(c.Check(data))
	if c.roundTrips != nil {
		now := time.Now()
		if c.measuring.Load() {
			c.roundTrips = append(c.roundTrips, now.Sub(c.lastEcho))
		}
		c.lastEcho = now
	}
	if !c.stopping.Load() {
		next = c.Next()
	}
	c.Received.Add(1)
	return next
}

func must(err error) {
	if err != nil {
		child.Exit(err)
	}
}

func drive(j job, parent child.Pipe) error {
	var now phase
	callers := make([]*caller, j.Conns)
	for i := range callers {
		callers[i] = &caller{phase: &now, inFlight: j.InFlight}
		callers[i].ID = uint32(i)
	}
	if j.Conns == 1 {
		callers[0].roundTrips = make([]time.Duration, 0, j.Length/(2*time.Microsecond))
	}
	received := func() (total uint64) {
		for _, c := range callers {
			total += uint64(c.Received.Load())
		}
		return total
	}
	all := func(holds func(*caller) bool) func() bool {
		return func() bool { return !slices.ContainsFunc(callers, func(c *caller) bool { return !holds(c) }) }
	}
	if err := j.contender().dial(j.Address, callers); err != nil {
		return err
	}
	must(await("a first echo on each connection", all(func(c *caller) bool { return c.Received.Load() > 0 })))
	time.Sleep(j.WarmUp())
	stopProfile, err := j.StartProfile("-client")
	if err := errors.Join(err, parent.Write(true)); err != nil {
		return err
	}

	if err := j.StartCounting(); err != nil {
		return err
	}
	now.measuring.Store(true)
	start, used, before := time.Now(), measure.Used(), received()
	time.Sleep(j.Length)
	must(await("an echo", func() bool { return received() > before+1 }))
	seen := report{Messages: received() - before, Elapsed: time.Since(start), Usage: measure.Used().Since(used)}
	now.measuring.Store(false)
	now.stopping.Store(true)
	must(stopProfile())

	must(await("the last echoes", all(func(c *caller) bool { return c.Received.Load() == c.Sent.Load() })))
	if times := callers[0].roundTrips; len(times) > 0 {
		slices.Sort(times)
		seen.Tail = times[len(times)*99/100]
	}
	return parent.Write(seen)
}

func await(what string, done func() bool) error {
	const patience = 30 * time.Second
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			return fmt.Errorf("%s did not come within %v", what, patience)
		}
	}
	return nil
}
