//go:build linux

package sock

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// MaxMessages is how many datagrams one system call can move.
const MaxMessages = 32

// mmsghdr is the kernel's struct of that name.
type mmsghdr struct {
	header unix.Msghdr
	size   uint32
}

// Messages is the argument of one sendmmsg or recvmmsg. It points into buffers that its user owns.
type Messages struct {
	list    [MaxMessages]mmsghdr
	vectors [MaxMessages]unix.Iovec
	names   [MaxMessages]unix.RawSockaddrInet6
}

// SetBuffer starts message i afresh, with the bytes to send or the space to receive into.
func (m *Messages) SetBuffer(i int, buffer []byte) {
	m.vectors[i] = Iovec(buffer)
	m.list[i].header = unix.Msghdr{
		Name:    (*byte)(unsafe.Pointer(&m.names[i])),
		Namelen: unix.SizeofSockaddrInet6,
		Iov:     &m.vectors[i],
		Iovlen:  1,
	}
}

// SetDestination addresses message i, after SetBuffer. If ipv6Socket is set, an IPv4 address is
// written in mapped form. The scope is an interface's index, and control may be empty.
func (m *Messages) SetDestination(i int, to netip.AddrPort, ipv6Socket bool, scope int, control []byte) {
	name := &m.names[i]
	if ipv6Socket || to.Addr().Is6() {
		*name = unix.RawSockaddrInet6{Family: unix.AF_INET6, Addr: to.Addr().As16(), Scope_id: uint32(scope)}
	} else {
		name4 := (*unix.RawSockaddrInet4)(unsafe.Pointer(name))
		*name4 = unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: to.Addr().As4()}
	}
	// The port is at the same offset in both families.
	port := (*[2]byte)(unsafe.Pointer(&name.Port))
	binary.BigEndian.PutUint16(port[:], to.Port())
	if len(control) > 0 {
		m.list[i].header.Control = &control[0]
		m.list[i].header.SetControllen(len(control))
	}
}

// Send sends the first count messages, and returns how many the kernel took.
func (m *Messages) Send(fd, count int) (int, unix.Errno) {
	return m.transfer(unix.SYS_SENDMMSG, fd, count)
}

// Recv receives into the first count messages, and returns how many it filled.
func (m *Messages) Recv(fd, count int) (int, unix.Errno) {
	return m.transfer(unix.SYS_RECVMMSG, fd, count)
}

func (m *Messages) transfer(call uintptr, fd, count int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&m.list[0])), uintptr(count), 0, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), 0
}

// Size returns how many bytes Recv put in message i.
func (m *Messages) Size(i int) int { return int(m.list[i].size) }

// Source returns the address from which Recv got message i.
func (m *Messages) Source(i int) netip.Addr {
	if m.names[i].Family == unix.AF_INET {
		return netip.AddrFrom4((*unix.RawSockaddrInet4)(unsafe.Pointer(&m.names[i])).Addr)
	}
	return netip.AddrFrom16(m.names[i].Addr).Unmap()
}
