package sys

import (
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Map returns size zeroed, page-aligned bytes outside Go's heap.
func Map(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	if size >= HugePage {
		// Buffers a page or more apart would each cost a TLB miss. It is only advice.
		_ = unix.Madvise(mem, unix.MADV_HUGEPAGE)
	}
	return mem, nil
}

// Reserve is Map for memory that may never be used: it costs only the small pages that are touched.
func Reserve(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("reserve %d bytes of address space: %w", size, err)
	}
	// This fails only on a kernel that has no huge pages anyway.
	_ = unix.Madvise(mem, unix.MADV_NOHUGEPAGE)
	return mem, nil
}

// Unmap releases exactly what Map or Reserve returned.
func Unmap(mem []byte) error { return unix.Munmap(mem) }

// LockedMemoryLimit returns how many bytes this process may pin, and false if
// it has no limit or is exempt from it.
func LockedMemoryLimit() (limit int64, limited bool) {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	if unix.Capget(&header, &caps[0]) == nil && caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && inFirstUserNamespace() {
		return 0, false
	}
	var rlimit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &rlimit) != nil || rlimit.Cur > math.MaxInt64 {
		return 0, false
	}
	return int64(rlimit.Cur), true
}

// inFirstUserNamespace tells where a capability counts for pinning. Only that namespace maps every user.
func inFirstUserNamespace() bool {
	users, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Contains(string(users), "4294967295")
}
