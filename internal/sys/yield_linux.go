package sys

import "golang.org/x/sys/unix"

// YieldCPU lets another thread that waits for this CPU run first. With none it returns at once.
func YieldCPU() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
