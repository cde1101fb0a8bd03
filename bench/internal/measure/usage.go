package measure

import (
	"fmt"
	"os"
	"runtime"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is what all of a process's threads have used.
type Usage struct {
	Elapsed, CPU time.Duration
	// Sleeps counts the times that a thread gave up its CPU to wait (ru_nvcsw).
	Sleeps      int64
	Allocations uint64
}

var started = time.Now()

// Used returns this process's usage so far. It stops the world for a moment.
func Used() Usage {
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // It fails only for bad arguments.
	return Usage{
		Elapsed:     time.Since(started),
		CPU:         time.Duration(usage.Utime.Nano() + usage.Stime.Nano()),
		Sleeps:      usage.Nvcsw,
		Allocations: memory.Mallocs,
	}
}

// Since returns what was used after before.
func (u Usage) Since(before Usage) Usage {
	return Usage{
		Elapsed:     u.Elapsed - before.Elapsed,
		CPU:         u.CPU - before.CPU,
		Sleeps:      u.Sleeps - before.Sleeps,
		Allocations: u.Allocations - before.Allocations,
	}
}

// CPUTimeOf returns the CPU time that another process has used. It reads the clock that
// clock_getcpuclockid(3) names, because /proc counts only in hundredths of a second.
func CPUTimeOf(pid int) (time.Duration, error) {
	const schedulerClock = 2
	clock := ^int32(pid)<<3 | schedulerClock
	var t unix.Timespec
	err := unix.ClockGettime(clock, &t)
	return time.Duration(t.Nano()), err
}

// Machine is the time of all CPUs so far, in ticks, and the part that a hypervisor gave to others.
type Machine struct{ total, stolen int64 }

// ReadMachine reads /proc/stat. If that cannot be read, it returns zero.
func ReadMachine() (m Machine) {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, io, irq, softIRQ int64
	_, _ = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d %d",
		&user, &nice, &system, &idle, &io, &irq, &softIRQ, &m.stolen)
	m.total = user + nice + system + idle + io + irq + softIRQ + m.stolen
	return m
}

// StolenSince returns the steal time after before, in percent.
func (m Machine) StolenSince(before Machine) float64 {
	return 100 * float64(m.stolen-before.stolen) / float64(max(m.total-before.total, 1))
}
