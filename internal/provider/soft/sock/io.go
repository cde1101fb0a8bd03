//go:build linux

package sock

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The provider's sockets never block, so these calls bypass Go's scheduler. Each returns a count of
// 0 when it fails, and none may be given an empty slice.

// Recv reads into buffer with one recvfrom.
func Recv(fd int, buffer []byte, flags uintptr) (int, syscall.Errno) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd),
		uintptr(unsafe.Pointer(&buffer[0])), uintptr(len(buffer)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// RecvVector reads into several buffers with one recvmsg.
func RecvVector(fd int, vector []unix.Iovec) (int, syscall.Errno) {
	header := unix.Msghdr{Iov: &vector[0]}
	header.SetIovlen(len(vector))
	n, _, errno := syscall.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// Send writes data with one sendto. It never raises SIGPIPE.
func Send(fd int, data []byte, flags uintptr) (int, syscall.Errno) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd),
		uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)), flags|unix.MSG_NOSIGNAL, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// SendVector writes several buffers with one sendmsg. It never raises SIGPIPE.
func SendVector(fd int, vector []unix.Iovec) (int, syscall.Errno) {
	header := unix.Msghdr{Iov: &vector[0]}
	header.SetIovlen(len(vector))
	n, _, errno := syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(fd),
		uintptr(unsafe.Pointer(&header)), unix.MSG_NOSIGNAL)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// Iovec describes data to the kernel.
func Iovec(data []byte) unix.Iovec {
	v := unix.Iovec{Base: &data[0]}
	v.SetLen(len(data))
	return v
}

// Transient reports whether a call that failed is worth repeating when the socket is next ready.
func Transient(errno syscall.Errno) bool { return errno == unix.EAGAIN || errno == unix.EINTR }
