//go:build linux

package sock

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// None is the value of a descriptor field that holds no socket.
	None = -1
	// UDPReceiveBuffer is the receive buffer that UDP sockets ask for. The kernel grants no more
	// than net.core.rmem_max.
	UDPReceiveBuffer = 4 << 20
)

// New makes a non-blocking socket of addr's family. The kind is SOCK_STREAM or SOCK_DGRAM.
func New(addr netip.Addr, kind int) (int, error) {
	family := unix.AF_INET6
	if addr.Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, unix.EMFILE) {
		return None, fmt.Errorf("the soft provider needs a socket for each connection; raise ulimit -n: %w", err)
	}
	if err != nil {
		return None, fmt.Errorf("create socket: %w", err)
	}
	return fd, nil
}

// Close closes fd. It returns no error, because Linux releases a socket whatever close returns.
func Close(fd int) { _ = unix.Close(fd) }

// SetOption sets an option that the socket can work without, and so ignores a failure.
func SetOption(fd, level, option, value int) {
	raw := int32(value)
	_, _, _ = syscall.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), uintptr(level), uintptr(option),
		uintptr(unsafe.Pointer(&raw)), unsafe.Sizeof(raw), 0)
}

// SetFlag turns on or off an option that the socket can work without, and ignores a failure.
func SetFlag(fd, level, option int, on bool) {
	value := 0
	if on {
		value = 1
	}
	SetOption(fd, level, option, value)
}

// SetTOS sets the type of service, or traffic class, of a socket of either family.
func SetTOS(fd int, tos uint8) {
	SetOption(fd, unix.IPPROTO_IP, unix.IP_TOS, int(tos))
	SetOption(fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(tos))
}

// MemInfo returns the socket's SO_MEMINFO counters. They are all 0 if the kernel does not give
// them.
func MemInfo(fd int) (counters [unix.SK_MEMINFO_VARS]uint32) {
	size := uint32(unsafe.Sizeof(counters))
	_, _, _ = syscall.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&counters)), uintptr(unsafe.Pointer(&size)), 0)
	return counters
}

// Errno returns the error number that err wraps, or EIO if it wraps none.
func Errno(err error) syscall.Errno {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	return syscall.EIO
}
