//go:build linux

package memory

import (
	"fmt"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/memmap"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// A kernel pins the pages of a region, and this provider cannot. So the provider checks the pages
// when they are registered, and survives the page fault if they go away afterwards.

// ErrGone is the cause of a failure on pages that went away after they were registered.
var ErrGone = fmt.Errorf("registered memory was unmapped, protected or cut from its file while in use: %w",
	syscall.EFAULT)

// checkMapped refuses memory that a kernel could not pin. It consults the process's memory map,
// because touching each page would make all of a large region resident.
func checkMapped(mem []byte, write bool) error {
	mappings, err := memmap.Overlapping(mem)
	if err != nil {
		// Without the map, only the last byte is checked.
		return checkReadable(mem, len(mem)-1)
	}
	start := uintptr(unsafe.Pointer(&mem[0]))
	checked := 0
	for _, m := range mappings {
		followsGap := m.Start > start+uintptr(checked)
		if followsGap || !m.Readable {
			return unreadable(checked)
		}
		if write && !m.Writable {
			return fmt.Errorf("the memory at offset %d is read-only: %w", checked, syscall.EFAULT)
		}
		checked = int(min(m.End-start, uintptr(len(mem))))
		// A mapping can reach past the end of its file.
		if m.File {
			if err := checkReadable(mem, checked-1); err != nil {
				return err
			}
		}
	}
	if checked < len(mem) {
		return unreadable(checked)
	}
	return nil
}

func checkReadable(mem []byte, offset int) error {
	if !Copy(make([]byte, 1), mem[offset:]) {
		return unreadable(offset)
	}
	return nil
}

func unreadable(offset int) error {
	return fmt.Errorf("the memory at offset %d is not mapped, cannot be read, or lies past the end of its file: %w",
		offset, syscall.EFAULT)
}

// Copy copies to or from registered memory, and reports false if a page is gone. It does nothing
// if both slices start at the same byte, as they do for a payload that was read into its place.
func Copy(to, from []byte) bool {
	return unsafe.SliceData(to) == unsafe.SliceData(from) || sys.CatchFault(func() { copy(to, from) })
}

// UpdateWord atomically applies change to the 64-bit word at the start of mem, and returns what
// the word held before. It reports false if the page is gone.
func UpdateWord(mem []byte, change func(uint64) uint64) (old uint64, ok bool) {
	word := (*atomic.Uint64)(unsafe.Pointer(&mem[0]))
	ok = sys.CatchFault(func() {
		old = word.Load()
		for !word.CompareAndSwap(old, change(old)) {
			old = word.Load()
		}
	})
	return old, ok
}
