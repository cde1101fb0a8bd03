package sys

import (
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
)

// Map returns size zeroed, page-aligned bytes outside Go's heap. The caller must Unmap them.
func Map(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, readWrite, anonymous)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	if size >= HugePage {
		// With small pages, buffers that lie a page or more apart would each cost a TLB miss. The
		// memory works all the same if the kernel does not take this advice.
		_ = unix.Madvise(mem, unix.MADV_HUGEPAGE)
	}
	return mem, nil
}

// Reserve returns size zeroed, page-aligned bytes that may never all be used. Only the pages that
// are touched cost memory, and they are small pages. The caller must Unmap the bytes.
func Reserve(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, readWrite, anonymous|unix.MAP_NORESERVE)
	if err != nil {
		return nil, fmt.Errorf("reserve %d bytes of address space: %w", size, err)
	}
	// This fails only on a kernel that has no huge pages anyway.
	_ = unix.Madvise(mem, unix.MADV_NOHUGEPAGE)
	return mem, nil
}

// Remap resizes memory from Reserve without copying it. The result replaces mem, and may have
// another address. If Remap fails, mem stays valid.
func Remap(mem []byte, size int) ([]byte, error) {
	moved, err := unix.Mremap(mem, size, unix.MREMAP_MAYMOVE)
	if err != nil {
		return nil, fmt.Errorf("reserve %d bytes of address space: %w", size, err)
	}
	return moved, nil
}

// Unmap releases mem, which must be the whole slice that Map, Reserve or Remap returned.
func Unmap(mem []byte) error { return unix.Munmap(mem) }

// LockedMemoryLimit returns how many bytes this process may pin, and false if
// it has no limit or is exempt from it.
func LockedMemoryLimit() (limit int64, limited bool) {
	// The kernel honours the capability only in the initial user namespace.
	if hasIPCLock() && inInitialUserNamespace() {
		return 0, false
	}
	var rlimit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &rlimit) != nil || rlimit.Cur > math.MaxInt64 {
		return 0, false
	}
	return int64(rlimit.Cur), true
}

// hasIPCLock reports whether the process has CAP_IPC_LOCK, which lifts the limit on pinned memory.
func hasIPCLock() bool {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	if unix.Capget(&header, &caps[0]) != nil {
		return false
	}
	return caps[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}

// inInitialUserNamespace recognises that namespace by its map of user ids, which covers them all.
func inInitialUserNamespace() bool {
	const everyUser = "4294967295"
	users, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Contains(string(users), everyUser)
}
