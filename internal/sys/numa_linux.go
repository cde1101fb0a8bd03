package sys

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// NodeOf returns the NUMA node of the page at addr, or a negative number if that is unknown, as for
// a page that has never been touched. It makes one system call, and leaves the page as it is.
func NodeOf(addr uintptr) int {
	// Without a list of nodes, move_pages only reports where the pages are.
	const thisProcess, onePage, noNodes = 0, 1, 0
	var node int32
	_, _, errno := unix.Syscall6(unix.SYS_MOVE_PAGES, thisProcess, onePage,
		uintptr(unsafe.Pointer(&addr)), noNodes, uintptr(unsafe.Pointer(&node)), 0)
	if errno != 0 {
		return -1
	}
	return int(node)
}
