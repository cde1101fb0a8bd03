package sys

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// KernelAtLeast reports whether uname gives the kernel's version as major.minor or later.
func KernelAtLeast(major, minor int) bool {
	var name unix.Utsname
	if unix.Uname(&name) != nil {
		return false
	}
	release := unix.ByteSliceToString(name.Release[:])
	var runningMajor, runningMinor int
	if _, err := fmt.Sscanf(release, "%d.%d", &runningMajor, &runningMinor); err != nil {
		return false
	}
	if runningMajor != major {
		return runningMajor > major
	}
	return runningMinor >= minor
}
