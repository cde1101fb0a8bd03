package sys

import (
	"math"
	"os"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// DescriptorLimit returns how many descriptors this process may have.
func DescriptorLimit() int {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil {
		return math.MaxInt32
	}
	return int(min(limit.Cur, math.MaxInt32))
}

// LowestFreeDescriptor returns the number that the next descriptor would get, or
// the limit if there is none. It learns that by making a copy of open.
func LowestFreeDescriptor(open int) int {
	fd, err := unix.FcntlInt(uintptr(open), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return DescriptorLimit()
	}
	_ = unix.Close(fd) // Linux releases it whatever close returns.
	return fd
}

// UsableMemory returns the machine's memory in bytes, or the limit of this process's control group if that is less. It is slow.
func UsableMemory() int64 {
	usable := int64(math.MaxInt64)
	var machine unix.Sysinfo_t
	if unix.Sysinfo(&machine) == nil {
		usable = int64(machine.Totalram) * int64(machine.Unit)
	}
	groups, _ := os.ReadFile("/proc/self/cgroup") // Without it, no limit is known.
	return min(usable, groupLimit("/sys/fs/cgroup", string(groups)))
}

// groupLimit returns the least memory limit of a process's control groups and their ancestors, in
// either version of the hierarchy that is mounted at root. groups is the text of its cgroup file.
func groupLimit(root, groups string) int64 {
	least := int64(math.MaxInt64)
	for line := range strings.Lines(groups) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controller, group, _ := strings.Cut(rest, ":")
		file, isMemory := map[string]string{"": "memory.max", "memory": "memory.limit_in_bytes"}[controller]
		// In a container only the last of these may exist, and it is then the container's own.
		for dir := path.Join("/", group); isMemory; dir = path.Dir(dir) {
			text, _ := os.ReadFile(path.Join(root, controller, dir, file))
			if limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64); err == nil {
				least = min(least, limit)
			}
			if dir == "/" {
				break
			}
		}
	}
	return least
}
