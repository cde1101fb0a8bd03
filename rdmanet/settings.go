package rdmanet

import (
	"cmp"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	// largestChunk bounds a message, and with it what a peer can make us hold.
	largestChunk = 64 << 10
	// A message fills one of the peer's receives, so that it needs no reassembly, unless they are smaller than this.
	smallestChunk = 8 << 10

	// defaultHandshakeTimeout is that of qpactor.
	defaultHandshakeTimeout = 30 * time.Second
	defaultLinger           = 3 * time.Second
	// A reader may rest for longer than the 10 s that qpactor allows a close.
	defaultCloseTimeout = 2 * time.Minute
)

// settings is what a Dialer and a ListenConfig have in common, with the defaults filled in.
type settings struct {
	config qpactor.Config
	linger time.Duration
	// insists is set by an explicit Linger, with which only the peer's word ends the wait of a Close.
	insists  bool
	tcpAddrs bool
}

func newSettings(network string, config qpactor.Config, linger time.Duration, tcpAddrs bool) (*settings, error) {
	if config.Raw {
		return nil, errRaw
	}
	family, err := familyOf(network)
	if err != nil {
		return nil, err
	}
	config.Family, config.MaxMessageSize = cmp.Or(family, config.Family), largestChunk
	// Every worker may be in a callback that waits for a stream.
	config.Inline = true
	config.CloseTimeout = cmp.Or(config.CloseTimeout, defaultCloseTimeout)
	// Code that asks for "tcp" may insist on package net's type.
	tcpAddrs = tcpAddrs || strings.HasPrefix(network, "tcp")
	return &settings{config: config, linger: cmp.Or(linger, defaultLinger), insists: linger > 0, tcpAddrs: tcpAddrs}, nil
}

// tcpDialer dials plain TCP from the same address, and within the same time, as RDMA.
func (s *settings) tcpDialer() net.Dialer {
	dialer := net.Dialer{Timeout: max(0, cmp.Or(s.config.HandshakeTimeout, defaultHandshakeTimeout))}
	if local := s.config.LocalAddr; local.IsValid() {
		dialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(local, 0))
	}
	return dialer
}

func (s *settings) addr(at netip.AddrPort) net.Addr {
	if s.tcpAddrs {
		return net.TCPAddrFromAddrPort(at)
	}
	return Addr{at}
}
