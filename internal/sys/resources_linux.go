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

// LowestFreeDescriptor returns the number that the next descriptor would get, or the limit if no
// number is free. It finds out by duplicating open, which may be any open descriptor.
func LowestFreeDescriptor(open int) int {
	// Neither call blocks, and telling Go's scheduler of them would wake its monitor thread.
	fd, _, errno := unix.RawSyscall(unix.SYS_FCNTL, uintptr(open), unix.F_DUPFD_CLOEXEC, 0)
	if errno != 0 {
		return DescriptorLimit()
	}
	_, _, _ = unix.RawSyscall(unix.SYS_CLOSE, fd, 0, 0) // Linux releases it whatever close returns.
	return int(fd)
}

// UsableMemory returns the machine's memory in bytes, or the limit of this process's control group
// if that is less. It reads several files, and so is slow.
func UsableMemory() int64 {
	usable := int64(math.MaxInt64)
	var machine unix.Sysinfo_t
	if unix.Sysinfo(&machine) == nil {
		usable = int64(machine.Totalram) * int64(machine.Unit)
	}
	groups, _ := os.ReadFile("/proc/self/cgroup") // Without it, no limit is known.
	return min(usable, groupLimit("/sys/fs/cgroup", string(groups)))
}

// limitFiles maps a controller, as /proc/self/cgroup names it, to the file that holds a group's
// memory limit. Version 2 of control groups leaves the name empty.
var limitFiles = map[string]string{
	"":       "memory.max",
	"memory": "memory.limit_in_bytes",
}

// groupLimit returns the least memory limit of a process's control groups and their ancestors. root
// is where the hierarchy is mounted, and groups is the text of the process's cgroup file, whose
// lines have the form "number:controller:group".
func groupLimit(root, groups string) int64 {
	least := int64(math.MaxInt64)
	for line := range strings.Lines(groups) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controller, group, _ := strings.Cut(rest, ":")
		file, isMemory := limitFiles[controller]
		if !isMemory {
			continue
		}
		// In a container only the top folder may exist. It then holds the container's own limit.
		for dir := path.Join("/", group); ; dir = path.Dir(dir) {
			least = min(least, readLimit(path.Join(root, controller, dir, file)))
			if dir == "/" {
				break
			}
		}
	}
	return least
}

// readLimit returns the number in a file. If the file is missing or says "max", there is no limit.
func readLimit(file string) int64 {
	text, _ := os.ReadFile(file)
	limit, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	if err != nil {
		return math.MaxInt64
	}
	return limit
}
