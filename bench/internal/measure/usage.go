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
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for bad arguments
	return Usage{time.Since(started), time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), usage.Nvcsw, memory.Mallocs}
}

// Since returns what was used after before.
func (u Usage) Since(before Usage) Usage {
	return Usage{u.Elapsed - before.Elapsed, u.CPU - before.CPU, u.Sleeps - before.Sleeps, u.Allocations - before.Allocations}
}

// CPUTimeOf reads the clock that clock_getcpuclockid(3) names. /proc counts only in hundredths of a second.
func CPUTimeOf(pid int) (time.Duration, error) {
	const schedulerClock = 2
	var t unix.Timespec
	err := unix.ClockGettime(^int32(pid)<<3|schedulerClock, &t)
	return time.Duration(t.Nano()), err
}

// Machine is the time of all CPUs so far, in ticks, and the part that a hypervisor gave to others.
type Machine struct{ total, stolen int64 }

// ReadMachine reads /proc/stat. Without that it returns zero.
func ReadMachine() (m Machine) {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, io, irq, softIRQ int64
	_, _ = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &io, &irq, &softIRQ, &m.stolen)
	m.total = user + nice + system + idle + io + irq + softIRQ + m.stolen
	return m
}

// StolenSince returns the steal time after before, in percent.
func (m Machine) StolenSince(before Machine) float64 {
	return 100 * float64(m.stolen-before.stolen) / float64(max(m.total-before.total, 1))
}
