//go:build linux

package shm

import (
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

const (
	// descriptorCount is how many descriptors make up a connection's rings.
	descriptorCount = 3
	// maxStrangers is how many datagrams from other senders Join looks past. That is more than a
	// mailbox holds: net.unix.max_dgram_qlen is 10 by default, and 512 under systemd.
	maxStrangers = 1024
)

var errNoRings = errors.New("the peer's rings did not arrive")

// Address says how to reach a Mailbox. It travels over the connection itself.
type Address struct {
	// Name is part of the name of an abstract Unix socket, which all the processes in its network
	// namespace can see.
	Name [16]byte
	// Secret tells the peer's datagram from any other process's.
	Secret [16]byte
}

// sockaddr has a fixed prefix, so that a peer cannot name another program's socket.
func (a *Address) sockaddr() *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@rdmaloop/" + hex.EncodeToString(a.Name[:])}
}

// Mailbox receives one connection's rings. It is an abstract Unix socket, which needs no file and
// no permission. A sender can pass it a file whose close blocks, so all its methods are slow. One
// goroutine at a time may use it.
type Mailbox struct {
	Address Address
	fd      int
}

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return noFD, fmt.Errorf("create a Unix socket: %w", err)
	}
	return fd, nil
}

// NewMailbox opens a mailbox at a random address.
func NewMailbox() (*Mailbox, error) {
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	m := &Mailbox{fd: fd}
	_, _ = rand.Read(m.Address.Name[:]) // It never fails.
	_, _ = rand.Read(m.Address.Secret[:])
	if err := unix.Bind(fd, m.Address.sockaddr()); err != nil {
		m.Close()
		return nil, fmt.Errorf("bind a Unix socket: %w", err)
	}
	return m, nil
}

// Close closes the mailbox, and whatever is still in it.
func (m *Mailbox) Close() { closeAll(m.fd) }

// send puts fds in the mailbox at a. They are there by the time that it returns.
func (a *Address) send(fds descriptors) error {
	fd, err := newSocket()
	if err != nil {
		return err
	}
	defer closeAll(fd)
	if err := unix.Sendmsg(fd, a.Secret[:], unix.UnixRights(fds.list()...), a.sockaddr(), 0); err != nil {
		return fmt.Errorf("send the rings: %w", err)
	}
	return nil
}

// Join opens the rings that the peer has sent with Create. It does not wait for them.
func (m *Mailbox) Join() (*Rings, error) {
	for range maxStrangers {
		var secret [len(m.Address.Secret)]byte
		rights := make([]byte, unix.CmsgSpace(4*descriptorCount))
		_, size, flags, _, err := unix.Recvmsg(m.fd, secret[:], rights, unix.MSG_CMSG_CLOEXEC)
		if err != nil {
			break
		}
		fds := parseRights(rights[:size])
		fromPeer := subtle.ConstantTimeCompare(secret[:], m.Address.Secret[:]) == 1
		if fromPeer && len(fds) == descriptorCount {
			doorbells := [2]Doorbell{creator: Doorbell(fds[1]), joiner: Doorbell(fds[2])}
			return join(descriptors{segment: fds[0], doorbells: doorbells})
		}
		closeAll(fds...)
		if fromPeer && flags&unix.MSG_CTRUNC != 0 {
			// The kernel drops the descriptors for which this process has no room.
			return nil, fmt.Errorf("receive the rings: %w", unix.EMFILE)
		}
	}
	return nil, errNoRings
}

// parseRights returns the descriptors that came with a datagram. The kernel has written the control
// data, so it is well formed.
func parseRights(control []byte) (fds []int) {
	messages, _ := unix.ParseSocketControlMessage(control)
	for i := range messages {
		rights, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, rights...)
	}
	return fds
}
