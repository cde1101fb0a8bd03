//go:build linux

package base

import (
	"encoding/binary"
	"net"
	"net/netip"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

// AH is an address handle. Its exported fields never change, and any goroutine may read them.
type AH struct {
	domain *PD
	Attr   provider.AHAttr
	// Dest is Attr.DestGID as an IP address.
	Dest netip.Addr
	// Source is set if Dest is a group or a link-local address. A QP that has no address of its own
	// sends by Source's interface.
	Source sock.LocalAddr
	// Control4 and Control6 are the control messages that set the traffic class and the hop limit,
	// of an IPv4 and of an IPv6 packet.
	Control4, Control6 []byte
	closed             atomic.Bool
}

// NewAH makes an address handle for the peer or group whose IP address is attr.DestGID.
func (p *PD) NewAH(attr provider.AHAttr) (provider.AH, error) {
	a := &AH{domain: p, Attr: attr, Dest: netip.AddrFrom16(attr.DestGID).Unmap()}
	if err := CheckPort(attr.Port); err != nil {
		return nil, err
	}
	if !attr.Global || a.Dest.IsUnspecified() {
		return nil, errs.Invalid("soft0 needs a global address whose GID is the peer's IP address")
	}
	if a.Dest.IsMulticast() || sock.NeedsZone(a.Dest) {
		table := sock.LocalAddrs()
		a.Source = table[0]
		if int(attr.SourceGIDIndex) < len(table) {
			a.Source = table[attr.SourceGIDIndex]
		}
	}
	if attr.TrafficClass != 0 {
		a.Control4 = appendControl(a.Control4, unix.IPPROTO_IP, unix.IP_TOS, attr.TrafficClass)
		a.Control6 = appendControl(a.Control6, unix.IPPROTO_IPV6, unix.IPV6_TCLASS, attr.TrafficClass)
	}
	if attr.HopLimit != 0 {
		a.Control4 = appendControl(a.Control4, unix.IPPROTO_IP, unix.IP_TTL, attr.HopLimit)
		a.Control6 = appendControl(a.Control6, unix.IPPROTO_IPV6, unix.IPV6_HOPLIMIT, attr.HopLimit)
	}
	if err := p.dev.Retain(&p.life); err != nil {
		return nil, err
	}
	return a, nil
}

// appendControl appends a control message that sets an option whose value is a C int.
func appendControl(control []byte, level, option int32, value uint8) []byte {
	const intSize = 4
	message := make([]byte, unix.CmsgSpace(intSize))
	header := (*unix.Cmsghdr)(unsafe.Pointer(&message[0]))
	header.Level = level
	header.Type = option
	header.SetLen(unix.CmsgLen(intSize))
	binary.NativeEndian.PutUint32(message[unix.CmsgLen(0):], uint32(value))
	return append(control, message...)
}

var errNoAH = errs.Invalid("a datagram needs an address handle from the QP's PD")

// CheckUsable fails unless a is an open address handle of domain. It may be called on a nil AH, and
// then fails.
func (a *AH) CheckUsable(domain *PD) error {
	switch {
	case a == nil || a.domain != domain:
		return errNoAH
	case a.closed.Load():
		return net.ErrClosed
	}
	return nil
}

// Close releases the handle. Requests that are posted already may still use it.
func (a *AH) Close() error {
	wasClosed := a.closed.Swap(true)
	if !wasClosed {
		a.domain.dev.Release(&a.domain.life)
	}
	return nil
}
