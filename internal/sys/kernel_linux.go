package sys

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// KernelAtLeast reports whether Linux says that it is that version, or a later one.
func KernelAtLeast(major, minor int) bool {
	var name unix.Utsname
	if unix.Uname(&name) != nil {
		return false
	}
	var hasMajor, hasMinor int
	_, err := fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &hasMajor, &hasMinor)
	return err == nil && (hasMajor > major || hasMajor == major && hasMinor >= minor)
}
