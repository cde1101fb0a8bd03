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

const patience = 30 * time.Second

// play takes one turn. The server ends with the process, since the fixture has no teardown.
func play(j job, parent child.Pipe) error {
	if err := loadFixture(); err != nil {
		return err
	}
	err := j.takeTurn(parent)
	if _, fault := readCounters(); fault != nil {
		time.Sleep(time.Second) // for an OnClose, whose cause says more
	}
	return err
}

func (j job) takeTurn(parent child.Pipe) error {
	if err := j.startServer(); err != nil {
		return err
	}
	runtime.GC()
	startTraffic(j.InFlight)
	// Every connection grows its queues before the window opens, however slow the machine.
	warm := uint64(4 * j.Conns * j.InFlight)
	if err := await("the first echoes", func(c counters) bool { return c.echoed >= warm }); err != nil {
		return err
	}
	time.Sleep(j.WarmUp())
	sample, err := j.observe()
	if err != nil {
		return err
	}
	stopTraffic()
	if err := await("the last echoes", func(c counters) bool { return c.echoed == c.offered }); err != nil {
		return err
	}
	last, err := readCounters()
	if err != nil {
		return err
	}
	sample[echoesInAll] = float64(last.echoed)
	return parent.Write(sample)
}

// die ends the turn, with the fixture's account of the cause if it has one.
func die(err error) {
	_, fault := readCounters()
	child.Exit(errors.Join(fault, err))
}

func await(what string, done func(counters) bool) error {
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Millisecond) {
		c, err := readCounters()
		if err != nil || done(c) {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%s did not come within %v: %+v", what, patience, c)
		}
	}
}

func (j job) observe() (measure.Sample, error) {
	stopProfile, err := j.StartProfile("")
	if err != nil {
		return nil, err
	}
	before := measure.Used()
	first, firstErr := readCounters()
	time.Sleep(j.Length)
	progressErr := await("an echo", func(c counters) bool { return c.echoed > first.echoed })
	used := measure.Used().Since(before)
	last, lastErr := readCounters()
	messages := float64(last.echoed - first.echoed)
	return measure.Sample{
		timePerMessage:      float64(used.Elapsed) / messages,
		cpuPerMessage:       float64(used.CPU) / messages,
		measure.Allocations: float64(used.Allocations) / messages,
	}, errors.Join(firstErr, progressErr, lastErr, stopProfile())
}
