//go:build !linux

package sys

// Remap fails.
func Remap([]byte, int) ([]byte, error) { return nil, ErrNotLinux }
