//go:build !gc || !amd64

package prefetch

import "unsafe"

func fetch(unsafe.Pointer, uintptr) {}
