//go:build cgo && linux

package rdmacore

// #include <stdint.h>
import "C"

import (
	"errors"
	"math"
	"syscall"
	"unsafe"
)

// This file has the helpers that pass Go values to C, and turn C's results into errors.

// cArray views a slice as an array of the C type that has the same layout.
func cArray[To, From any](slice []From) *To { return (*To)(unsafe.Pointer(unsafe.SliceData(slice))) }

// cLength returns a slice's length, capped at what C can count in an int.
func cLength[T any](slice []T) C.uint32_t { return C.uint32_t(min(len(slice), math.MaxInt32)) }

// address returns a pointer as a number, which cgo passes without checking it.
func address[T any](object *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(object))) }

func cBool(on bool) C.uint8_t {
	if on {
		return 1
	}
	return 0
}

// errnoError returns the error for a call that has failed. Some paths in the libraries fail without
// setting errno, and the error is then EIO.
func errnoError(errno error) error {
	if errno == nil {
		return syscall.EIO
	}
	return explainDenial(errno)
}

// checkErrno returns the error of a call that fails with -1 and errno, as the CM's calls do.
func checkErrno(result C.int, errno error) error {
	if result == 0 {
		return nil
	}
	return errnoError(errno)
}

// checkResult returns the error of a call whose result is an errno, as with most verbs. Some
// drivers negate the errno.
func checkResult(result C.int) error {
	if result == 0 {
		return nil
	}
	return explainDenial(syscall.Errno(max(result, -result)))
}

// checkPointer returns the error of a call that returns a new object, or else NULL and errno.
func checkPointer[T any](object *T, errno error) error {
	if object == nil {
		return errnoError(errno)
	}
	return nil
}

// isNoEvent reports whether a fetch failed only because there is no event now. An interrupted fetch
// counts too: the descriptors are level-triggered, so it will be tried again.
func isNoEvent(err error) bool {
	return errors.Is(err, syscall.EAGAIN) || errors.Is(err, syscall.EINTR)
}
