//go:build linux

package sock

import (
	"encoding/binary"
	"net/netip"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// This file has the calls that open and end a connection. None of them blocks, so they bypass Go's
// scheduler. Telling the scheduler would wake its monitor thread, which costs more than the call.

// Address is an IP address and port as the kernel takes them. It has room for either family.
type Address struct{ raw unix.RawSockaddrInet6 }

// NewAddress converts addr. It looks up a zone in the calling thread's network namespace.
func NewAddress(addr netip.AddrPort) (a Address) {
	ip := addr.Addr()
	if ip.Is4() {
		*a.ipv4() = unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: ip.As4()}
	} else {
		a.raw = unix.RawSockaddrInet6{Family: unix.AF_INET6, Addr: ip.As16(), Scope_id: zoneIndex(ip.Zone())}
	}
	binary.BigEndian.PutUint16(a.port(), addr.Port())
	return a
}

func (a *Address) ipv4() *unix.RawSockaddrInet4 {
	return (*unix.RawSockaddrInet4)(unsafe.Pointer(&a.raw))
}

// port returns the bytes of the port, which are at the same offset in both families.
func (a *Address) port() []byte { return (*[2]byte)(unsafe.Pointer(&a.raw.Port))[:] }

// addrPort converts an address that the kernel has filled in, in the same way as AddrPort.
func (a *Address) addrPort() netip.AddrPort {
	port := int(binary.BigEndian.Uint16(a.port()))
	switch a.raw.Family {
	case unix.AF_INET:
		return AddrPort(&unix.SockaddrInet4{Port: port, Addr: a.ipv4().Addr})
	case unix.AF_INET6:
		return AddrPort(&unix.SockaddrInet6{Port: port, Addr: a.raw.Addr, ZoneId: a.raw.Scope_id})
	}
	return netip.AddrPort{}
}

// Bind binds fd to addr.
func Bind(fd int, addr Address) error { return giveAddress(unix.SYS_BIND, fd, addr) }

// Connect connects fd to addr, or starts to. The zero Address disconnects it.
func Connect(fd int, addr Address) error { return giveAddress(unix.SYS_CONNECT, fd, addr) }

func giveAddress(call uintptr, fd int, addr Address) error {
	_, _, errno := syscall.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&addr)), unsafe.Sizeof(addr))
	return asError(errno)
}

// Accept takes a client from a listening socket. The new socket does not block.
func Accept(listener int) (fd int, peer netip.AddrPort, err error) {
	var addr Address
	size := uint32(unsafe.Sizeof(addr))
	accepted, _, errno := syscall.RawSyscall6(unix.SYS_ACCEPT4, uintptr(listener), uintptr(unsafe.Pointer(&addr)),
		uintptr(unsafe.Pointer(&size)), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0)
	if errno != 0 {
		return None, netip.AddrPort{}, errno
	}
	return int(accepted), addr.addrPort(), nil
}

// BoundAddr returns the address to which fd is bound.
func BoundAddr(fd int) netip.AddrPort {
	var addr Address
	size := uint32(unsafe.Sizeof(addr))
	// It fails only for a bad descriptor.
	_, _, _ = syscall.RawSyscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&addr)),
		uintptr(unsafe.Pointer(&size)))
	return addr.addrPort()
}

// CloseWrite sends a FIN behind the bytes that fd holds. It does nothing if the peer has reset.
func CloseWrite(fd int) {
	_, _, _ = syscall.RawSyscall(unix.SYS_SHUTDOWN, uintptr(fd), unix.SHUT_WR, 0)
}

// Count returns the number of bytes that an ioctl such as SIOCOUTQ reports.
func Count(fd int, request uint) (int, error) {
	var count int32
	_, _, errno := syscall.RawSyscall(unix.SYS_IOCTL, uintptr(fd), uintptr(request), uintptr(unsafe.Pointer(&count)))
	return int(count), asError(errno)
}

// LoopbackIsUp reports whether the loopback interface is up in the network namespace of fd.
func LoopbackIsUp(fd int) bool {
	request, _ := unix.NewIfreq("lo") // It refuses only a long name.
	_, _, errno := syscall.RawSyscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCGIFFLAGS, uintptr(unsafe.Pointer(request)))
	return errno == 0 && request.Uint16()&unix.IFF_UP != 0
}

// CloseUnicast is Close for a socket that has joined no group, since leaving one can block.
func CloseUnicast(fd int) { _, _, _ = syscall.RawSyscall(unix.SYS_CLOSE, uintptr(fd), 0, 0) }

func asError(errno syscall.Errno) error {
	if errno != 0 {
		return errno
	}
	return nil
}
