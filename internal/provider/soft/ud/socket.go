//go:build linux

package ud

import (
	"errors"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

const (
	// sendTries bounds how often a send is tried because it met the error of an earlier datagram.
	sendTries = 8
	// maxQueuedErrors bounds the work of one call to clearErrors.
	maxQueuedErrors = 256
)

// portUse says whether other sockets may be bound to a socket's address and port.
type portUse uint8

const (
	ownPort portUse = iota
	sharedPort
)

// openUDP makes a UDP socket that is bound to addr. An IPv6 socket takes IPv4 as well.
func openUDP(addr netip.AddrPort, use portUse) (int, error) {
	fd, err := sock.New(addr.Addr(), unix.SOCK_DGRAM)
	if err != nil {
		return sock.None, err
	}
	sock.SetFlag(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, false)
	sock.SetFlag(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, use == sharedPort)
	sock.SetOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, sock.UDPReceiveBuffer)
	if err := sock.Bind(fd, sock.NewAddress(addr)); err != nil {
		sock.Close(fd)
		return sock.None, err
	}
	return fd, nil
}

// openUnicastSocket makes a QP's own socket on a free port of addr, or of every address if addr is
// zero.
func openUnicastSocket(addr netip.Addr) (int, error) {
	if !addr.IsValid() {
		fd, err := openUnicastSocket(netip.IPv6Unspecified())
		if errors.Is(err, unix.EAFNOSUPPORT) {
			return openUnicastSocket(netip.IPv4Unspecified())
		}
		return fd, err
	}
	fd, err := openUDP(netip.AddrPortFrom(addr, 0), ownPort)
	if err != nil {
		return sock.None, err
	}
	enableErrorQueue(fd)
	return fd, nil
}

// openPublisherSocket makes a socket that sends to groups by local's interface, and by no other.
func openPublisherSocket(local sock.LocalAddr) (int, error) {
	source := local.Addr
	if source == netip.IPv6Loopback() {
		// On loopback, IPv6 groups travel inside IPv4 ones.
		source = sock.Loopback4()
	}
	fd, err := openUDP(netip.AddrPortFrom(source, 0), ownPort)
	if err != nil {
		return sock.None, err
	}
	if source.Is4() {
		request := unix.IPMreqn{Address: source.As4(), Ifindex: int32(local.Interface)}
		err = unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_IF, &request)
	} else {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_IF, local.Interface)
	}
	if err != nil {
		sock.Close(fd)
		return sock.None, err
	}
	// Nobody reads this socket.
	sock.SetOption(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0)
	enableErrorQueue(fd)
	return fd, nil
}

// openGroupSocket makes a socket that hears one group on local's interface. With a socket for each
// group, the kernel's limit on one socket's memberships never applies.
func openGroupSocket(group netip.Addr, local sock.LocalAddr) (int, error) {
	ipGroup := ipGroupFor(group, local)
	fd, err := openUDP(netip.AddrPortFrom(ipGroup.WithZone(strconv.Itoa(local.Interface)), groupPort), sharedPort)
	if err != nil {
		return sock.None, err
	}
	if err := addMembership(fd, ipGroup, local); err != nil {
		sock.Close(fd)
		return sock.None, err
	}
	return fd, nil
}

func addMembership(fd int, ipGroup netip.Addr, local sock.LocalAddr) error {
	if ipGroup.Is6() {
		request := unix.IPv6Mreq{Multiaddr: ipGroup.As16(), Interface: uint32(local.Interface)}
		return unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &request)
	}
	sock.SetFlag(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, false)
	request := unix.IPMreqn{Multiaddr: ipGroup.As4(), Ifindex: int32(local.Interface)}
	if local.Interface == 0 && local.Addr.Is4() {
		// With neither an index nor an address, the kernel would pick the default route's
		// interface.
		request.Address = local.Addr.As4()
	}
	return unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &request)
}

// enableErrorQueue makes a send fail when the interface's queue drops it, which Linux otherwise
// hides. The socket then also collects ICMP's answers to earlier datagrams, until clearErrors.
func enableErrorQueue(fd int) {
	sock.SetFlag(fd, unix.IPPROTO_IP, unix.IP_RECVERR, true)
	sock.SetFlag(fd, unix.IPPROTO_IPV6, unix.IPV6_RECVERR, true)
}

// clearErrors empties a socket's error queue, and reports whether it held anything.
func clearErrors(fd int) (found bool) { return discard(fd, unix.MSG_ERRQUEUE, maxQueuedErrors) > 0 }

// discardDatagrams drops up to limit of the datagrams that wait in a socket.
func discardDatagrams(fd, limit int) { discard(fd, 0, limit) }

// discard reads with those flags and drops up to limit packets, and returns how many there were.
func discard(fd int, flags uintptr, limit int) int {
	var firstByte [1]byte
	for count := range limit {
		if _, errno := sock.Recv(fd, firstByte[:], flags); errno != 0 {
			return count
		}
	}
	return limit
}

// sendMessages sends the first count messages of m, and returns how many the kernel took. If it
// took none, the error says why it refused message 0.
func sendMessages(fd int, m *sock.Messages, count int) (sent int, errno unix.Errno) {
	for try := range sendTries {
		sent, errno = m.Send(fd, count)
		if errno == 0 || sock.Transient(errno) {
			break
		}
		// ICMP's answer to an earlier datagram fails one call, whether or not the error queue still
		// has it. So the first failure proves nothing, and nor does one with errors queued.
		hadEarlierErrors := clearErrors(fd)
		if try > 0 && !hadEarlierErrors {
			break
		}
	}
	return sent, errno
}
