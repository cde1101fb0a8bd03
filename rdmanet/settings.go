package rdmanet

import (
	"cmp"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	// defaultHandshakeTimeout repeats the default of qpactor.Config.HandshakeTimeout.
	defaultHandshakeTimeout = 30 * time.Second
	defaultLinger           = 3 * time.Second
	// defaultCloseTimeout replaces qpactor's 10 s, since a stream's reader may rest for longer.
	defaultCloseTimeout = 2 * time.Minute
	// maxMessageSize bounds how much memory one of the peer's messages can take.
	maxMessageSize = 64 << 10
)

// settings is what a Dialer and a ListenConfig have in common, with the defaults filled in.
type settings struct {
	config qpactor.Config
	linger time.Duration
	// explicitLinger is set if the user gave a positive Linger. Close then always waits for the
	// peer to confirm that it has everything.
	explicitLinger bool
	tcpAddrs       bool
}

func newSettings(network string, config qpactor.Config, linger time.Duration, tcpAddrs bool) (*settings, error) {
	if config.Raw {
		return nil, errRaw
	}
	family, err := familyOf(network)
	if err != nil {
		return nil, err
	}
	config.Family = cmp.Or(family, config.Family)
	config.MaxMessageSize = maxMessageSize
	config.CloseTimeout = cmp.Or(config.CloseTimeout, defaultCloseTimeout)
	// A stream must not need a worker, because every worker may be in a callback that waits for it.
	config.Inline = true
	return &settings{
		config:         config,
		linger:         cmp.Or(linger, defaultLinger),
		explicitLinger: linger > 0,
		// Code that asks for "tcp" may assert that an address is a *net.TCPAddr.
		tcpAddrs: tcpAddrs || strings.HasPrefix(network, "tcp"),
	}, nil
}

// tcpDialer returns a dialer for plain TCP with the same local address and timeout as RDMA has.
func (s *settings) tcpDialer() net.Dialer {
	// "No timeout" is negative in a qpactor.Config, and zero in a net.Dialer.
	timeout := max(0, cmp.Or(s.config.HandshakeTimeout, defaultHandshakeTimeout))
	dialer := net.Dialer{Timeout: timeout}
	if local := s.config.LocalAddr; local.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(local, 0))
	}
	return dialer
}

// tcpNetwork returns package net's name for TCP with the configured IP version.
func (s *settings) tcpNetwork() string {
	switch s.config.Family {
	case cmevents.IPv4:
		return "tcp4"
	case cmevents.IPv6:
		return "tcp6"
	default:
		return "tcp"
	}
}

// netAddr returns an address as the type that the user expects.
func (s *settings) netAddr(addr netip.AddrPort) net.Addr {
	if s.tcpAddrs {
		return net.TCPAddrFromAddrPort(addr)
	}
	return Addr{AddrPort: addr}
}
