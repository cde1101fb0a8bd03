package measure

import (
	"encoding/binary"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// threadCounters holds a perf event for each thread, which also counts the threads that it starts.
var threadCounters []int

// StartCounting has Used count this process's system calls from now on, if that was asked for.
func (w Window) StartCounting() error { return w.count(unix.PerfBitInherit) }

// HoldCounters keeps the kernel's counting switched on between turns. Each switch rewrites
// the running kernel's code, which now and then crashes a guest under QEMU's emulation.
func (p Plan) HoldCounters() error { return Window{Count: p.Count}.count(0) }

func (w Window) count(bits uint64) error {
	if !w.Count {
		return nil
	}
	if err := openThreadCounters(bits); err != nil {
		return fmt.Errorf("count system calls, which needs root and tracefs at /sys/kernel/tracing: %w", err)
	}
	return nil
}

func openThreadCounters(bits uint64) error {
	id, err := os.ReadFile("/sys/kernel/tracing/events/raw_syscalls/sys_enter/id")
	if err != nil {
		return err
	}
	event := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: uint32(unsafe.Sizeof(unix.PerfEventAttr{})), Bits: bits}
	if event.Config, err = strconv.ParseUint(strings.TrimSpace(string(id)), 10, 64); err != nil {
		return err
	}
	threads, err := os.ReadDir("/proc/self/task")
	if err != nil {
		return err
	}
	for _, thread := range threads {
		tid, _ := strconv.Atoi(thread.Name()) // The kernel names them by number.
		fd, err := unix.PerfEventOpen(&event, tid, -1, -1, unix.PERF_FLAG_FD_CLOEXEC)
		if err != nil {
			return err
		}
		threadCounters = append(threadCounters, fd)
	}
	return nil
}

func systemCalls() (total int64) {
	for _, fd := range threadCounters {
		var count [8]byte
		_, _ = unix.Read(fd, count[:]) // An open counter can always be read.
		total += int64(binary.NativeEndian.Uint64(count[:]))
	}
	return total
}
