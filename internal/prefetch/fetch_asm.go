//go:build gc && amd64

package prefetch

import "unsafe"

//go:noescape
func fetch(start unsafe.Pointer, lines uintptr)
