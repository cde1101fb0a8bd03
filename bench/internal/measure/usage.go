package measure

import (
	"fmt"
	"os"
	"runtime"
	"syscall"
	"time"
)

// Usage is what all of a process's threads have used.
type Usage struct {
	CPU time.Duration
	// Sleeps counts the times that a thread gave up its CPU to wait (ru_nvcsw).
	Sleeps int64
	// SystemCalls stays 0 until Window.StartCounting.
	SystemCalls, CgoCalls int64
}

// Used returns this process's usage so far.
func Used() Usage {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only for bad arguments
	return Usage{time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), usage.Nvcsw, systemCalls(), runtime.NumCgoCall()}
}

// Since returns what was used after before.
func (u Usage) Since(before Usage) Usage {
	return Usage{u.CPU - before.CPU, u.Sleeps - before.Sleeps, u.SystemCalls - before.SystemCalls, u.CgoCalls - before.CgoCalls}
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
