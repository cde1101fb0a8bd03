package child

import (
	"fmt"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// Placement says where the server and the client of a turn run. The zero value leaves that to the
// kernel.
type Placement struct {
	// OneCPU puts both on the same CPU.
	OneCPU bool
	// Pinned gives each a CPU in the guest, and puts Soft-RoCE's work queue on the server's.
	// Otherwise a round trip there doubles with the CPU that the work queue happens to get.
	Pinned bool
	// Spins puts both in the guest's idle scheduling class, so that their polling does not starve
	// the emulated device.
	Spins bool
	// ServerNet and ClientNet, if set, are the paths of the network namespaces in which they run.
	ServerNet, ClientNet string
}

// InGuest reports whether this process runs under scripts/rdma-guest.
func InGuest() bool { return os.Getenv("RDMA_GUEST_ADDR") != "" }

// Server returns the command under which the server is to run.
func (p Placement) Server() []string { return append(inNamespace(p.ServerNet), p.command(0)...) }

// Client returns the command under which the client is to run.
func (p Placement) Client() []string { return append(inNamespace(p.ClientNet), p.command(1)...) }

func inNamespace(path string) []string {
	if path == "" {
		return nil
	}
	return []string{"nsenter", "--net=" + path}
}

func onCPU(cpu int) []string {
	return []string{"env", "GOMAXPROCS=2", "taskset", "-c", strconv.Itoa(cpu)}
}

func (p Placement) command(guestCPU int) (words []string) {
	switch {
	case p.OneCPU:
		words = onCPU(firstCPU())
	case p.Pinned && InGuest():
		words = onCPU(guestCPU)
	}
	if p.Spins && InGuest() {
		words = append(words, "chrt", "-i", "0")
	}
	return words
}

// PlaceDevice moves the guest's work queues for the next turn.
func (p Placement) PlaceDevice() error {
	if !InGuest() {
		return nil
	}
	mask := 1<<runtime.NumCPU() - 1
	if p.Pinned {
		mask = 1
	}
	return os.WriteFile("/sys/devices/virtual/workqueue/cpumask", fmt.Appendf(nil, "%x", mask), 0)
}

// firstCPU returns the first CPU that this process may use. If that is unknown it guesses 0, and
// taskset fails if the guess is wrong.
func firstCPU() int {
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil {
		return 0
	}
	cpu := 0
	for !allowed.IsSet(cpu) {
		cpu++
	}
	return cpu
}
