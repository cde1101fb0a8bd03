package sys

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Readers is a list of descriptors to wait for with poll(2). The zero value is empty.
type Readers struct{ fds []unix.PollFd }

// Reset empties the list.
func (r *Readers) Reset() { r.fds = r.fds[:0] }

// Add appends fd.
func (r *Readers) Add(fd int) { r.fds = append(r.fds, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}) }

// Wait returns once a descriptor is readable, limit has passed, or a signal has come. It does not
// tell Go's scheduler that it blocks, so the caller keeps its P meanwhile.
func (r *Readers) Wait(limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(unsafe.SliceData(r.fds))), uintptr(len(r.fds)),
		uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
}

// Block returns once a descriptor is readable, limit has passed, or a signal has come. Unlike Wait,
// it lets the runtime give the caller's P to other goroutines meanwhile.
func (r *Readers) Block(limit time.Duration) {
	timeout := unix.NsecToTimespec(int64(limit))
	_, _ = unix.Ppoll(r.fds, &timeout, nil) // After an error none is ready.
}

// Ready reports whether the last Wait or Block found the descriptor at index i readable.
func (r *Readers) Ready(i int) bool { return r.fds[i].Revents != 0 }
