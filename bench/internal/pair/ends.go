package pair

import (
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// contender is a server and its client. Both run until the process ends, and end it if they fail.
type contender interface {
	listen(on string) (address string)
	// dial starts the callers' traffic.
	dial(address string, callers []*caller)
}

func serve(j job, parent child.Pipe) error {
	server := j.contender()
	if err := parent.Write(server.listen(net.JoinHostPort(j.Host, "0"))); err != nil {
		return err
	}
	var arrived func() uint64
	if sink, ok := server.(*oneWay); ok {
		arrived = sink.arrived
	}
	j.watchWindow(parent, "-server", arrived, new(phase))
	parent.AwaitEnd()
	return nil
}

func drive(j job, parent child.Pipe) error {
	var now phase
	callers := make([]*caller, j.Callers)
	for i := range callers {
		callers[i] = &caller{phase: &now, inFlight: j.InFlight}
		callers[i].ID = uint32(i)
	}
	if j.Callers*j.InFlight == 1 && j.Stack != stream {
		callers[0].roundTrips = make([]time.Duration, 0, j.Length/(2*time.Microsecond))
	}
	answered := func() (total uint64) {
		for _, c := range callers {
			total += uint64(c.Received.Load())
		}
		return total
	}
	j.contender().dial(j.Address, callers)
	for _, c := range callers {
		await("a first answer", func() bool { return c.Received.Load() > 0 })
	}
	time.Sleep(j.WarmUp())
	if err := parent.Write(true); err != nil {
		return err
	}
	j.watchWindow(parent, "-client", answered, &now)

	awaitStep(parent)
	now.stopping.Store(true)
	for _, c := range callers {
		await("the last answers", func() bool { return c.Received.Load() == c.Sent.Load() })
	}
	sample := measure.Sample{}
	if times := callers[0].roundTrips; len(times) > 0 {
		slices.Sort(times)
		sample[measure.Median], sample[measure.Tail] = 1e6*times[len(times)/2].Seconds(), 1e6*times[len(times)*999/1000].Seconds()
	}
	return parent.Write(sample)
}

// watchWindow reports what this process does in the window. count may be nil.
func (j job) watchWindow(parent child.Pipe, end string, count func() uint64, now *phase) {
	// The window's edges wait for messages to complete, since a large one can take much of it.
	edge := func() uint64 {
		if count == nil {
			return 0
		}
		seen := count()
		await("a message", func() bool { return count() > seen+1 })
		return count()
	}
	awaitStep(parent)
	stopProfile := child.Must(j.StartProfile(end))
	first := edge()
	before := measure.Used()
	now.measuring.Store(true)
	awaitStep(parent)
	last := edge()
	now.measuring.Store(false)
	used := measure.Used().Since(before)
	child.Check(stopProfile())
	child.Check(parent.Write(report{used, last - first}))
}

// awaitStep ends the process if the parent has given up, since the other child then has the cause.
func awaitStep(parent child.Pipe) {
	if parent.Read(new(string)) != nil {
		child.Exit(nil)
	}
}

func await(what string, done func() bool) {
	const patience = 30 * time.Second
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			child.Exit(fmt.Errorf("%s did not come within %v", what, patience))
		}
	}
}

type phase struct{ measuring, stopping atomic.Bool }

// caller is one client, the same for every contender: each echo is checked, and answered with the next message.
type caller struct {
	echo.Stream
	*phase
	inFlight int
	// roundTrips is nil unless the caller times its messages.
	roundTrips []time.Duration
	lastAnswer time.Time
}

// answer returns the message to send for an echo, or nil once the turn is ending.
func (c *caller) answer(data []byte) (next []byte) {
	child.Check(c.Check(data))
	c.timeRoundTrip()
	if !c.stopping.Load() {
		next = c.Next()
	}
	c.Received.Add(1)
	return next
}

func (c *caller) timeRoundTrip() {
	if c.roundTrips == nil {
		return
	}
	now := time.Now()
	if c.measuring.Load() {
		c.roundTrips = append(c.roundTrips, now.Sub(c.lastAnswer))
	}
	c.lastAnswer = now
}

// keepCalling passes one message after another through exchange, which returns its echo.
func (c *caller) keepCalling(exchange func([]byte) []byte) {
	next := c.Next()
	for next != nil {
		next = c.answer(exchange(next))
	}
}

// keepDoing repeats a transfer that checks itself. It always has one counted as sent until it has stopped.
func (c *caller) keepDoing(transfer func()) {
	c.Sent.Add(1)
	for c.Received.Load() != c.Sent.Load() {
		transfer()
		c.timeRoundTrip()
		if !c.stopping.Load() {
			c.Sent.Add(1)
		}
		c.Received.Add(1)
	}
}
