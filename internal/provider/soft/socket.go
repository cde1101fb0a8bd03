//go:build linux

package soft

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const noSocket = -1

func loopback4() netip.Addr { return netip.AddrFrom4([4]byte{127, 0, 0, 1}) }

func unmap(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())
}

// newSocket makes a non-blocking socket of addr's family.
func newSocket(addr netip.Addr, kind int) (int, error) {
	family := unix.AF_INET6
	if addr.Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if errors.Is(err, unix.EMFILE) {
		return noSocket, fmt.Errorf("the soft provider needs a socket for each connection; raise ulimit -n: %w", err)
	} else if err != nil {
		return noSocket, fmt.Errorf("create socket: %w", err)
	}
	return fd, nil
}

// closeSocket has nothing to report: Linux releases a socket whatever close returns.
func closeSocket(fd int) { _ = unix.Close(fd) }

// tune sets an option that the socket works without.
func tune(fd, level, option, value int) { _ = unix.SetsockoptInt(fd, level, option, value) }

func setTOS(fd int, tos uint8) {
	tune(fd, unix.IPPROTO_IP, unix.IP_TOS, int(tos))
	tune(fd, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(tos))
}

func flag(on bool) int {
	if on {
		return 1
	}
	return 0
}

func sockaddr(addr netip.AddrPort) unix.Sockaddr {
	if addr.Addr().Is4() {
		return &unix.SockaddrInet4{Port: int(addr.Port()), Addr: addr.Addr().As4()}
	}
	return &unix.SockaddrInet6{Port: int(addr.Port()), Addr: addr.Addr().As16(), ZoneId: zoneIndex(addr.Addr().Zone())}
}

func needsZone(addr netip.Addr) bool { return addr.Is6() && addr.IsLinkLocalUnicast() }

// zoneIndex gives 0 for an unknown zone, which the kernel then refuses.
func zoneIndex(zone string) uint32 {
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil || zone == "" {
		return uint32(index)
	}
	if link, err := net.InterfaceByName(zone); err == nil {
		return uint32(link.Index)
	}
	return 0
}

// zoneName asks about one interface, where package net would list them all.
func zoneName(index uint32) string {
	request, _ := unix.NewIfreq("") // It refuses only a long name.
	request.SetUint32(index)
	if fd, err := newSocket(netip.IPv6Unspecified(), unix.SOCK_DGRAM); err == nil {
		defer closeSocket(fd)
		if unix.IoctlIfreq(fd, unix.SIOCGIFNAME, request) == nil {
			return request.Name()
		}
	}
	return strconv.FormatUint(uint64(index), 10)
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		addr := netip.AddrFrom16(sa.Addr).Unmap()
		if sa.ZoneId != 0 {
			addr = addr.WithZone(zoneName(sa.ZoneId))
		}
		return netip.AddrPortFrom(addr, uint16(sa.Port))
	}
	return netip.AddrPort{}
}

func localAddrOf(fd int) netip.AddrPort {
	sa, _ := unix.Getsockname(fd) // It fails only for a bad descriptor.
	return addrPort(sa)
}

// sourceFor asks the routing table, and sends nothing. From may be zero or a wildcard.
func sourceFor(from, to netip.Addr) (netip.Addr, error) {
	if from.IsLoopback() && !to.IsLoopback() && !to.IsMulticast() {
		return netip.Addr{}, fmt.Errorf("%v cannot be reached from loopback: %w", to, unix.ENETUNREACH)
	}
	fd, err := newSocket(to, unix.SOCK_DGRAM)
	if err != nil {
		return netip.Addr{}, err
	}
	defer closeSocket(fd)
	if from.IsValid() && !from.IsUnspecified() {
		if to.IsMulticast() {
			return from, nil
		}
		if err := unix.Bind(fd, sockaddr(netip.AddrPortFrom(from, 0))); err != nil {
			return netip.Addr{}, err
		}
	}
	if err := unix.Connect(fd, sockaddr(netip.AddrPortFrom(to, 9))); err != nil {
		// With no route to a group, its members can only be on this host.
		if to.IsMulticast() && to.Is4() {
			return loopback4(), nil
		} else if to.IsMulticast() {
			return netip.IPv6Loopback(), nil
		}
		return netip.Addr{}, err
	}
	return localAddrOf(fd).Addr(), nil
}

// status turns err into a CM event's status.
func status(err error) int32 {
	errno := syscall.EIO
	errors.As(err, &errno)
	return -int32(errno)
}

// The data path's sockets never block, so its calls bypass the scheduler.

func rawRecv(fd int, into []byte, flags uintptr) (int, syscall.Errno) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(&into[0])), uintptr(len(into)), flags, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

func rawRecvVector(fd int, vector []unix.Iovec) (int, syscall.Errno) {
	header := unix.Msghdr{Iov: &vector[0]}
	header.SetIovlen(len(vector))
	n, _, errno := syscall.RawSyscall(unix.SYS_RECVMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

func rawSend(fd int, data []byte, flags uintptr) (int, syscall.Errno) {
	n, _, errno := syscall.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)), flags|unix.MSG_NOSIGNAL, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

func rawSendVector(fd int, vector []unix.Iovec) (int, syscall.Errno) {
	header := unix.Msghdr{Iov: &vector[0]}
	header.SetIovlen(len(vector))
	n, _, errno := syscall.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&header)), unix.MSG_NOSIGNAL)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// socketMemory returns a socket's accounts, which are all 0 where the kernel does not say.
func socketMemory(fd int) (memory [unix.SK_MEMINFO_VARS]uint32) {
	size := uint32(unsafe.Sizeof(memory))
	_, _, _ = syscall.RawSyscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&memory)), uintptr(unsafe.Pointer(&size)), 0)
	return memory
}

// sendRoom estimates how many bytes a TCP socket would take now. It is 0 where the kernel does not say.
func sendRoom(fd int) int {
	memory := socketMemory(fd)
	// The kernel charges its own overhead too.
	return (int(memory[unix.SK_MEMINFO_SNDBUF]) - int(memory[unix.SK_MEMINFO_WMEM_QUEUED])) / 8 * 7
}

func iovec(data []byte) unix.Iovec {
	v := unix.Iovec{Base: &data[0]}
	v.SetLen(len(data))
	return v
}

// transient reports whether a call that failed is worth repeating when the socket is next ready.
func transient(errno syscall.Errno) bool { return errno == unix.EAGAIN || errno == unix.EINTR }
