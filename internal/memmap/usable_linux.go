package memmap

import (
	"fmt"
	"syscall"
	"unsafe"
)

// DeviceCanWrite predicts whether a device will be allowed to write to all of mem. It fails with
// EFAULT if a device cannot even read all of it. If the process cannot read its own memory map, it
// reports true.
func DeviceCanWrite(mem []byte) (bool, error) {
	mappings, unknown := Overlapping(mem)
	if unknown != nil {
		return true, nil
	}
	start := uintptr(unsafe.Pointer(unsafe.SliceData(mem)))
	readableUpTo := start
	canWrite := true
	for _, m := range mappings {
		if m.Start > readableUpTo || !m.Readable {
			break
		}
		readableUpTo = m.End
		canWrite = canWrite && m.Writable && !m.WritesBack()
	}
	if readableUpTo < start+uintptr(len(mem)) {
		return false, fmt.Errorf("%w; all of the memory must be mapped and readable", syscall.EFAULT)
	}
	return canWrite, nil
}
