package main

import (
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/console"
)

const (
	// minLockedMemory is the limit that the library's defaults are chosen to fit.
	minLockedMemory = 8 << 20
	// minConnections is the number of connections that a limit should have room for. It counts only
	// their rings, which are the memory that a NIC pins for a connection's queues. The buffers of
	// those connections need as much again.
	minConnections = 1000
)

// lockedMemory is this process's limit on the memory that devices may pin.
type lockedMemory struct {
	Unlimited bool   `json:"unlimited"`
	Limit     uint64 `json:"limit_bytes"`
	// Exempt means that the process has CAP_IPC_LOCK, so the limit does not apply to it.
	Exempt bool `json:"exempt"`
}

func readLockedMemory() lockedMemory {
	var limit unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	if err != nil || limit.Cur >= math.MaxInt64 {
		return lockedMemory{Unlimited: true}
	}
	// The kernel honours the capability only in the initial user namespace.
	return lockedMemory{Limit: limit.Cur, Exempt: hasCapIPCLock() && inInitialUserNamespace()}
}

func hasCapIPCLock() bool {
	const capIPCLock = 14
	// Any failure here leaves the set of capabilities empty.
	status, _ := os.ReadFile("/proc/self/status")
	_, rest, _ := strings.Cut(string(status), "CapEff:")
	digits, _, _ := strings.Cut(rest, "\n")
	effective, _ := strconv.ParseUint(strings.TrimSpace(digits), 16, 64)
	return effective&(1<<capIPCLock) != 0
}

// inInitialUserNamespace recognizes that namespace by its map, which has every user id in it. A
// kernel without user namespaces has no map.
func inInitialUserNamespace() bool {
	const allUserIDs = "4294967295"
	uidMap, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Contains(string(uidMap), allUserIDs)
}

// below reports whether the process may lock fewer than that many bytes.
func (m lockedMemory) below(bytes uint64) bool {
	return !m.Unlimited && !m.Exempt && m.Limit < bytes
}

func (m lockedMemory) String() string {
	switch {
	case m.Unlimited:
		return "unlimited"
	case m.Exempt:
		return console.Bytes(m.Limit) + " (ulimit -l), but this process has CAP_IPC_LOCK and is exempt"
	default:
		return console.Bytes(m.Limit) + " (ulimit -l)"
	}
}

// examineLockedMemory reports a limit that is too low for a server, unless the limit is already
// among the problems.
func (r *doctorReport) examineLockedMemory() {
	if slices.ContainsFunc(r.Problems, func(p problem) bool { return p.Code == codeLockedMemory }) {
		return
	}
	limit := r.LockedMemory.Limit
	for _, device := range r.Devices {
		ringBytes := uint64(device.RingBytes)
		if r.LockedMemory.below(ringBytes * minConnections) {
			r.add(lockedMemoryProblem(fmt.Sprintf(
				"the locked-memory limit is %s, which the rings of %d connections on %s would fill, "+
					"with no room for buffers", console.Bytes(limit), limit/ringBytes, device.Name)))
			return
		}
	}
	if r.LockedMemory.below(minLockedMemory) {
		r.add(lockedMemoryProblem(fmt.Sprintf(
			"the locked-memory limit is %s, and a server needs %s for a few hundred connections",
			console.Bytes(limit), console.Bytes(minLockedMemory))))
	}
}
