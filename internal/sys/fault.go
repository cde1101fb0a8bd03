package sys

import "runtime/debug"

// CatchFault runs access, and reports false if a page fault stopped it. Other panics pass through.
func CatchFault(access func()) (ok bool) {
	before := debug.SetPanicOnFault(true)
	defer func() {
		debug.SetPanicOnFault(before)
		if ok {
			return
		}
		failure := recover()
		if _, isFault := failure.(interface{ Addr() uintptr }); !isFault {
			panic(failure)
		}
	}()
	access()
	return true
}
