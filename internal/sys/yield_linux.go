package sys

import "golang.org/x/sys/unix"

// YieldCPU lets any other thread that waits for this CPU run first. If none does, it returns at
// once.
func YieldCPU() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
