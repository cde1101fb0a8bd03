package sys

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Remap gives what Reserve returned a new size without copying it. The bytes may move, unless it fails.
func Remap(mem []byte, size int) ([]byte, error) {
	moved, err := unix.Mremap(mem, size, unix.MREMAP_MAYMOVE)
	if err != nil {
		return nil, fmt.Errorf("reserve %d bytes of address space: %w", size, err)
	}
	return moved, nil
}
