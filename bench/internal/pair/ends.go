package pair

import (
	"net"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// contender is a server and its client. Both run until the process ends, and end it if they fail.
type contender interface {
	// listen starts the server, and returns the address at which it listens.
	listen(on string) (address string)
	// dial starts the callers' traffic.
	dial(address string, callers []*caller)
}

// serve is the server's process.
func serve(j job, parent child.Pipe) error {
	server := j.contender()
	address := server.listen(net.JoinHostPort(j.Host, "0"))
	child.Check(parent.Write(address))
	var arrived func() uint64
	if sink, ok := server.(*oneWay); ok {
		arrived = sink.arrived
	}
	j.watchWindow(parent, "-server", arrived, new(phase))
	parent.AwaitEnd()
	return nil
}

// drive is the client's process.
func drive(j job, parent child.Pipe) error {
	var address string
	child.Check(parent.Read(&address))
	var current phase
	callers := j.newCallers(&current)
	j.contender().dial(address, callers)
	for _, c := range callers {
		child.Check(child.Await("a first answer", func() bool { return c.Received.Load() > 0 }))
	}
	child.Check(carriers.await(j.Carrier))
	time.Sleep(j.WarmUp())
	child.Check(parent.Write(true))

	answered := func() (total uint64) {
		for _, c := range callers {
			total += uint64(c.Received.Load())
		}
		return total
	}
	j.watchWindow(parent, "-client", answered, &current)
	child.Check(carriers.check(j.Carrier))

	awaitStep(parent)
	current.stopping.Store(true)
	for _, c := range callers {
		child.Check(child.Await("the last answers", func() bool { return c.Received.Load() == c.Sent.Load() }))
	}
	if callers[0].roundTrips == nil {
		return parent.Write(measure.Sample{})
	}
	return parent.Write(callers[0].roundTrips.Sample())
}

func (j job) newCallers(current *phase) []*caller {
	callers := make([]*caller, j.Callers)
	for i := range callers {
		callers[i] = &caller{phase: current, inFlight: j.InFlight}
		callers[i].ID = uint32(i)
	}
	// Only a lone message that gets an answer is timed.
	if j.Callers*j.InFlight == 1 && j.Stack != stream {
		callers[0].roundTrips = new(measure.Histogram)
	}
	return callers
}

// watchWindow reports to the parent what this process does in the window. count returns the
// messages so far, and is nil in a process that does not count them.
func (j job) watchWindow(parent child.Pipe, profileSuffix string, count func() uint64, current *phase) {
	// The window opens and closes just as a message completes, since a large one can take much of
	// it.
	awaitEdge := func() uint64 {
		if count == nil {
			return 0
		}
		seen := count()
		child.Check(child.Await("a message", func() bool { return count() > seen+1 }))
		return count()
	}
	awaitStep(parent)
	stopProfile := child.Must(j.StartProfile(profileSuffix))
	first := awaitEdge()
	before := measure.Used()
	current.measuring.Store(true)

	awaitStep(parent)
	last := awaitEdge()
	current.measuring.Store(false)
	used := measure.Used().Since(before)
	child.Check(stopProfile())
	child.Check(parent.Write(report{Usage: used, Messages: last - first}))
}

// awaitStep waits for the parent's next step. If the parent has given up it ends the process
// without an error, since the other child then reports the cause.
func awaitStep(parent child.Pipe) {
	var step string
	if parent.Read(&step) != nil {
		child.Exit(nil)
	}
}
