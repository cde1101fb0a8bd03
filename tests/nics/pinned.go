//go:build cgo && linux

package nics

// static void take(void *pointers) {}
import "C"

import "unsafe"

// isPinned reports whether C may keep the address of a Go byte. It asks cgo, which panics when it
// is passed Go memory that holds a pointer to an unpinned object.
func isPinned(first *byte) (pinned bool) {
	defer func() { pinned = recover() == nil }()
	inside := &struct{ first *byte }{first: first}
	C.take(unsafe.Pointer(inside))
	return true
}
