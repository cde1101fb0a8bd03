package pair

import (
	"context"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/bench/internal/link"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// job is one side of a row.
type job struct {
	measure.Window
	echo.Mode
	child.Placement
	Stack    stack
	Provider verbs.ProviderName
	Host     string
	// Carrier is what must carry the busy connections.
	Carrier verbs.Carrier
	// Each caller keeps InFlight messages of Size bytes in flight.
	Callers, InFlight, Size int
	// Idle is how many more connections the client opens, and leaves idle.
	Idle int
	// Links, if there are any, lie between the two ends.
	Links link.Shape
	// Block is the size of each READ in a batch of Size bytes.
	Block int
	// Rails and TrustsKeys are for an rpc client's config.
	Rails      int
	TrustsKeys bool
}

// Roles are the children in which a turn runs.
var Roles = child.Pair[job]{
	Server: child.Role[job]{Name: "server", Play: serve},
	Client: child.Role[job]{Name: "client", Play: drive},
}

// The parent takes the children through these steps. The load runs from before the window opens
// until after it has closed.
const (
	openWindow  = "open"
	closeWindow = "close"
	stopLoad    = "stop"
)

// report is what one process saw in the window.
type report struct {
	measure.Usage
	// Messages is counted by a server only if it does not answer them.
	Messages uint64
}

func (j job) turn(ctx context.Context, w measure.Window) (sample measure.Sample, err error) {
	j.Window = w
	if j.Links.Count > 0 {
		network, err := link.New(ctx, j.Links)
		if err != nil {
			return nil, err
		}
		defer network.Close()
		j.ServerNet, j.ClientNet = network.Namespaces()
	}
	use := func(server, client *child.Process) (err error) {
		sample, err = j.measureWindow(server, client)
		return err
	}
	err = Roles.Run(ctx, j, j.Placement, use, j.environment()...)
	return sample, err
}

// environment returns the variables to set in both children.
func (j job) environment() []string {
	if j.Carrier == verbs.CarrierTCPOff {
		return []string{"RDMALOOP_SOFT_SHM=0"}
	}
	return nil
}

func (j job) measureWindow(server, client *child.Process) (measure.Sample, error) {
	if err := announce(openWindow, server, client); err != nil {
		return nil, err
	}
	time.Sleep(j.Length)
	if err := announce(closeWindow, server, client); err != nil {
		return nil, err
	}
	var served, called report
	if err := server.Read(&served); err != nil {
		return nil, err
	}
	if err := client.Read(&called); err != nil {
		return nil, err
	}
	if err := announce(stopLoad, client); err != nil {
		return nil, err
	}
	// The client's sample has the round trips, if it timed any.
	var sample measure.Sample
	if err := client.Read(&sample); err != nil {
		return nil, err
	}
	j.addCosts(sample, served, called)
	return sample, nil
}

func announce(step string, to ...*child.Process) error {
	for _, process := range to {
		if err := process.Write(step); err != nil {
			return err
		}
	}
	return nil
}

// addCosts adds the rate to the sample, and what each message cost. The windows of the two
// processes differ a little in length, so each one's counts are first taken per second.
func (j job) addCosts(sample measure.Sample, served, called report) {
	counter := called
	if served.Messages > 0 {
		counter = served
	}
	rate := float64(counter.Messages) / counter.Elapsed.Seconds()
	sample.SetRate(rate, j.Size)

	add := func(r report, sleeps measure.Metric) {
		messages := rate * r.Elapsed.Seconds()
		sample[measure.CPU] += measure.Micros(r.CPU.Seconds()) / messages
		sample[measure.Allocations] += float64(r.Allocations) / messages
		sample[sleeps] = float64(r.Sleeps) / messages
	}
	add(served, serverSleeps)
	add(called, callerSleeps)
}
