//go:build linux

package soft

import (
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/memmap"
)

// A kernel pins the pages of a region, and this provider cannot. So it checks
// them when they are registered, and survives their going away afterwards.

var errMemoryGone = fmt.Errorf("registered memory was unmapped, protected or cut from its file while in use: %w", syscall.EFAULT)

// checkMapped refuses what a kernel could not pin. It asks for the process's map,
// since trying each page would make all of a large region resident.
func checkMapped(mem []byte, write bool) error {
	mappings, err := memmap.Overlapping(mem)
	if err != nil {
		return checkReadable(mem, len(mem)-1)
	}
	base, checked := uintptr(unsafe.Pointer(&mem[0])), 0
	for _, m := range mappings {
		switch {
		case m.Start > base+uintptr(checked) || !m.Readable:
			return unreadable(checked)
		case write && !m.Writable:
			return fmt.Errorf("the memory at offset %d is read-only: %w", checked, syscall.EFAULT)
		}
		checked = int(min(m.End-base, uintptr(len(mem))))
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
	if !copyUser(make([]byte, 1), mem[offset:]) {
		return unreadable(offset)
	}
	return nil
}

func unreadable(offset int) error {
	return fmt.Errorf("the memory at offset %d is not mapped, cannot be read, or lies past the end of its file: %w", offset, syscall.EFAULT)
}

// guarded runs access, and reports false if that met a page that is not there.
func guarded(access func()) (ok bool) {
	before := debug.SetPanicOnFault(true)
	defer func() {
		debug.SetPanicOnFault(before)
		if ok {
			return
		}
		failure := recover()
		if _, fault := failure.(interface{ Addr() uintptr }); !fault {
			panic(failure)
		}
	}()
	access()
	return true
}

// copyUser is copy, where either side is registered memory. Bytes that have landed are in place already.
func copyUser(to, from []byte) bool {
	return unsafe.SliceData(to) == unsafe.SliceData(from) || guarded(func() { copy(to, from) })
}

// updateUser changes the word at the start of mem atomically, and returns what it held.
func updateUser(mem []byte, change func(uint64) uint64) (old uint64, ok bool) {
	word := (*atomic.Uint64)(unsafe.Pointer(&mem[0]))
	ok = guarded(func() {
		for old = word.Load(); !word.CompareAndSwap(old, change(old)); {
			old = word.Load()
		}
	})
	return old, ok
}
