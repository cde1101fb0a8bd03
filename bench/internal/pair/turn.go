package pair

import (
	"context"
	"errors"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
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
	// Each caller keeps InFlight messages of Size bytes in flight.
	Callers, InFlight, Size int
	// Address is the server's, for the client.
	Address string
}

// The children in which a turn runs.
var (
	Server = child.Role[job]{Name: "server", Play: serve}
	Client = child.Role[job]{Name: "client", Play: drive}
)

// The parent takes both children through these steps. The window is measured while the load runs on at both its ends.
const openWindow, closeWindow, stopLoad = "open", "close", "stop"

// report is what one process saw in the window. A server counts messages only if it does not answer them.
type report struct {
	measure.Usage
	Messages uint64
}

func (r report) perSecond(amount float64) float64 { return amount / r.Elapsed.Seconds() }

func (j job) turn(ctx context.Context, w measure.Window) (sample measure.Sample, err error) {
	j.Window = w
	if err := j.PlaceDevice(); err != nil {
		return nil, err
	}
	server, err := Server.Under(j.Server()).Start(ctx, j)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	if err := server.Read(&j.Address); err != nil {
		return nil, err
	}
	client, err := Client.Under(j.Client()).Start(ctx, j)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, client.Close()) }()

	var warm bool
	if err := client.Read(&warm); err != nil {
		return nil, err
	}
	if err := errors.Join(server.Write(openWindow), client.Write(openWindow)); err != nil {
		return nil, err
	}
	time.Sleep(j.Length)
	var served, called report
	if err := errors.Join(server.Write(closeWindow), client.Write(closeWindow), server.Read(&served), client.Read(&called)); err != nil {
		return nil, err
	}
	if err := errors.Join(client.Write(stopLoad), client.Read(&sample)); err != nil {
		return nil, err
	}

	rate := called.perSecond(float64(called.Messages))
	if served.Messages > 0 {
		rate = served.perSecond(float64(served.Messages))
	}
	sample[measure.Rate], sample[measure.Bandwidth] = rate, rate*float64(j.Size)/1e6
	sample[measure.CPU] = 1e6 * (served.perSecond(served.CPU.Seconds()) + called.perSecond(called.CPU.Seconds())) / rate
	sample[measure.Allocations] = (served.perSecond(float64(served.Allocations)) + called.perSecond(float64(called.Allocations))) / rate
	sample[callerSleeps], sample[serverSleeps] = called.perSecond(float64(called.Sleeps))/rate, served.perSecond(float64(served.Sleeps))/rate
	return sample, nil
}
