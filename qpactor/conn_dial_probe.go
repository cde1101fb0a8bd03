package qpactor

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/rdmaloop/rdmaloop/internal/iwarpprobe"
)

// probePort fails unless the dialled port speaks iWARP, or is closed. It is for a driver that crashes
// the kernel if another protocol answers, and whose connect to a silent host cannot be interrupted.
// Every dial asks anew, since a port can change hands. It blocks until the dial is given up.
func (c *Conn) probePort() error {
	dialer := net.Dialer{LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(c.local.Addr(), 0))}
	if _, err := iwarpprobe.Run(c.dialling, dialer, "tcp", c.id.RemoteAddr().String()); err != nil {
		return fmt.Errorf("connect: %w", err)
	}
	return nil
}
