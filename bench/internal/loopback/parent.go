package loopback

import (
	"context"
	"errors"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

func (j job) start(ctx context.Context, role child.Role[job]) (*child.Process, error) {
	env := []string{"RDMALOOP_PROVIDER=" + string(j.Provider)}
	if j.OneCPU {
		cpu, err := child.FirstCPU()
		if err != nil {
			return nil, err
		}
		role.Under, env = []string{"taskset", "-c", cpu}, append(env, "GOMAXPROCS=2")
	} else if j.Idle {
		role.Under = idleClass
	}
	return role.Start(ctx, j, env...)
}

func (j job) turn(ctx context.Context) (_ measure.Sample, err error) {
	server, err := j.start(ctx, Server)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	if err := server.Read(&j.Address); err != nil {
		return nil, err
	}
	client, err := j.start(ctx, Client)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, client.Close()) }()

	var warm bool
	if err := client.Read(&warm); err != nil {
		return nil, err
	}
	var served, seen report
	if err := errors.Join(server.Write(warm), server.Read(&served), client.Read(&seen)); err != nil {
		return nil, err
	}
	micros := func(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }
	messages := float64(seen.Messages)
	sample := measure.Sample{cpuPerMessage: micros(served.CPU+seen.CPU) / messages}
	if j.Conns == 1 {
		sample[roundTrip], sample[roundTripTail] = micros(seen.Elapsed)/messages, micros(seen.Tail)
		sample[callerSleeps], sample[serverSleeps] = float64(seen.Sleeps)/messages, float64(served.Sleeps)/messages
		if j.Count {
			sample[callerCalls], sample[callerCgo] = float64(seen.SystemCalls)/messages, float64(seen.CgoCalls)/messages
		}
	} else {
		sample[rate] = messages / seen.Elapsed.Seconds()
	}
	return sample, nil
}

// The children in which a turn runs.
var (
	Server = child.Role[job]{Name: "loopback server", Play: serve}
	Client = child.Role[job]{Name: "loopback client", Play: drive}
)
