package main

import (
	"math"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// comfortableLockedMemory is what the zero Config is made to fit.
const comfortableLockedMemory = 8 << 20

// manyConnections is how many connections' rings a limit should hold. Their buffers need as much again.
const manyConnections = 1000

// lockedMemory is this process's limit on the memory that devices may pin.
type lockedMemory struct {
	Unlimited bool   `json:"unlimited"`
	Limit     uint64 `json:"limit_bytes"`
	// Exempt means that the process has CAP_IPC_LOCK, so the limit does not hold for it.
	Exempt bool `json:"exempt"`
}

func readLockedMemory() lockedMemory {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil || limit.Cur >= math.MaxInt64 {
		return lockedMemory{Unlimited: true}
	}
	return lockedMemory{Limit: limit.Cur, Exempt: mayLockAnyAmount()}
}

func mayLockAnyAmount() bool {
	const capIPCLock = 14
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := strings.Cut(string(status), "CapEff:")
	digits, _, _ := strings.Cut(rest, "\n")
	effective, _ := strconv.ParseUint(strings.TrimSpace(digits), 16, 64)
	// The capability counts only in the first user namespace, which maps every user to itself.
	users, err := os.ReadFile("/proc/self/uid_map")
	return effective&(1<<capIPCLock) != 0 && (err != nil || strings.Contains(string(users), "4294967295"))
}

func (m lockedMemory) below(bytes uint64) bool {
	return !m.Unlimited && !m.Exempt && m.Limit < bytes
}

func (m lockedMemory) String() string {
	switch {
	case m.Unlimited:
		return "unlimited"
	case m.Exempt:
		return bytesIn(m.Limit) + " (ulimit -l), but this process has CAP_IPC_LOCK and is exempt"
	}
	return bytesIn(m.Limit) + " (ulimit -l)"
}
