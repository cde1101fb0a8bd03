//go:build cgo && linux

package nulldev

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// play takes one turn. The server ends with the process, since the device takes the end of any
// connection for a fault.
func play(j job, parent child.Pipe) error {
	if err := loadDevice(); err != nil {
		return err
	}
	sample, err := j.takeTurn()
	if _, fault := readCounters(); fault != nil {
		// Leave time for an OnClose to end the process, since its cause says more.
		time.Sleep(time.Second)
	}
	if err != nil {
		return err
	}
	return parent.Write(sample)
}

func (j job) takeTurn() (measure.Sample, error) {
	if err := j.startServer(); err != nil {
		return nil, err
	}
	runtime.GC()
	startTraffic(j.InFlight)
	// Every connection must have grown its queues before the window opens, however slow the
	// machine.
	warm := uint64(4 * j.Conns * j.InFlight)
	if _, err := await("the first echoes", func(c counters) bool { return c.echoed >= warm }); err != nil {
		return nil, err
	}
	time.Sleep(j.WarmUp())
	sample, err := j.measureWindow()
	if err != nil {
		return nil, err
	}
	stopTraffic()
	last, err := await("the last echoes", func(c counters) bool { return c.echoed == c.offered })
	if err != nil {
		return nil, err
	}
	sample[echoesInAll] = float64(last.echoed)
	return sample, nil
}

func (j job) measureWindow() (sample measure.Sample, err error) {
	stopProfile, err := j.StartProfile("")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, stopProfile()) }()

	before := measure.Used()
	first, err := readCounters()
	if err != nil {
		return nil, err
	}
	time.Sleep(j.Length)
	if _, err := await("an echo", func(c counters) bool { return c.echoed > first.echoed }); err != nil {
		return nil, err
	}
	used := measure.Used().Since(before)
	last, err := readCounters()
	if err != nil {
		return nil, err
	}
	messages := float64(last.echoed - first.echoed)
	return measure.Sample{
		timePerMessage:      float64(used.Elapsed) / messages,
		cpuPerMessage:       float64(used.CPU) / messages,
		measure.Allocations: float64(used.Allocations) / messages,
	}, nil
}

// await returns the device's counters once they satisfy done. It fails at once if the server breaks
// a rule.
func await(what string, done func(counters) bool) (latest counters, fault error) {
	err := child.Await(what, func() bool {
		latest, fault = readCounters()
		return fault != nil || done(latest)
	})
	if err != nil {
		return latest, fmt.Errorf("%w: %+v", err, latest)
	}
	return latest, fault
}

// die ends the turn, with the device's account of the cause if it has one.
func die(err error) {
	_, fault := readCounters()
	child.Exit(errors.Join(fault, err))
}
