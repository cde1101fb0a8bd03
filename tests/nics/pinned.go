//go:build cgo && linux

package nics

// static void take(void *pointers) {}
import "C"

import "unsafe"

// isPinned reports whether C may keep the address of that Go byte. cgo checks so when it is passed inside other Go memory.
func isPinned(first *byte) (pinned bool) {
	defer func() { pinned = recover() == nil }()
	inside := &struct{ first *byte }{first}
	C.take(unsafe.Pointer(inside))
	return true
}
