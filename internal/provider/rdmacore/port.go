//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// portReadingLifetime is how long a reading of an active port is reused, so that a burst of
// handshakes does not cost a query each. A query takes a NIC several firmware commands, and on RoCE
// it also takes the one kernel lock that guards all network interfaces. A handshake that misses a
// change in this way fares no worse than one that came just before the change.
const portReadingLifetime = 20 * time.Millisecond

// portReading is what a handshake needs to know of a port.
type portReading struct {
	number    uint8
	state     provider.PortState
	activeMTU int
	taken     time.Time
}

// recentPort queries a port, unless it has just been found active.
func (d *device) recentPort(number uint8) (portReading, error) {
	last := d.lastActivePort.Load()
	if last != nil && last.number == number && time.Since(last.taken) < portReadingLifetime {
		return *last, nil
	}
	if err := d.hold(); err != nil {
		return portReading{}, err
	}
	defer d.release()
	taken := time.Now()
	attr, err := d.queryPort(number)
	reading := portReading{
		number:    number,
		state:     provider.PortState(attr.state),
		activeMTU: mtuBytes(attr.active_mtu),
		taken:     taken,
	}
	if err == nil && reading.state == provider.PortActive {
		d.lastActivePort.Store(&reading)
	}
	return reading, err
}

func (d *device) ActiveMTU(port uint8) (int, error) {
	reading, err := d.recentPort(port)
	return reading.activeMTU, err
}

func (d *device) Port(number uint8) (provider.PortInfo, error) {
	if err := errs.Within("the port number", int(number), 1, d.info.Ports, d.info.Name); err != nil {
		return provider.PortInfo{}, err
	}
	if err := d.hold(); err != nil {
		return provider.PortInfo{}, err
	}
	defer d.release()
	attr, err := d.queryPort(number)
	if err != nil {
		return provider.PortInfo{}, err
	}
	info := provider.PortInfo{
		State:          provider.PortState(attr.state),
		LinkLayer:      linkLayer(&attr),
		ActiveMTU:      mtuBytes(attr.active_mtu),
		MaxMTU:         mtuBytes(max(attr.max_mtu, attr.active_mtu)), // siw can report a maximum below the active MTU.
		MaxMessageSize: uint32(attr.max_msg_sz),
		LID:            uint16(attr.lid),
	}
	rows, ok := d.queryGIDs(number, int(attr.gid_tbl_len))
	if !ok {
		rows = d.readGIDs(number, int(attr.gid_tbl_len))
	}
	for _, row := range rows {
		if row.GID != (provider.GID{}) {
			info.GIDs = append(info.GIDs, row.GIDEntry)
		}
	}

	interfaces, err := net.Interfaces()
	if err != nil {
		return provider.PortInfo{}, err
	}
	interfaces = slices.DeleteFunc(interfaces, func(ifc net.Interface) bool {
		return !slices.ContainsFunc(rows, func(row gidRow) bool { return row.belongsTo(ifc, d.info.Transport) })
	})
	if len(interfaces) == 1 {
		info.Interface = interfaces[0].Name
	}
	info.Addrs, err = addressesOf(interfaces)
	return info, err
}

func (d *device) queryPort(number uint8) (attr C.struct_ibv_port_attr, err error) {
	err = checkResult(C.rl_ibv_query_port(d.raw, C.uint8_t(number), &attr))
	return attr, err
}

func (d *device) hasEthernetPort() bool {
	for index := range d.info.Ports {
		if attr, err := d.queryPort(uint8(index + 1)); err == nil && linkLayer(&attr) == provider.LinkEthernet {
			return true
		}
	}
	return false
}

// linkLayer returns a port's link layer. Old kernels report InfiniBand as "unspecified", which is
// 0.
func linkLayer(attr *C.struct_ibv_port_attr) provider.LinkLayer {
	return max(provider.LinkLayer(attr.link_layer), provider.LinkInfiniBand)
}

// addressesOf lists the interfaces' IP addresses, best first.
func addressesOf(interfaces []net.Interface) ([]netip.Addr, error) {
	var all []netip.Addr
	for _, ifc := range interfaces {
		addrs, err := ifc.Addrs()
		if err != nil {
			return nil, err
		}
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			if err != nil {
				continue
			}
			addr := prefix.Addr().Unmap()
			if addr.IsLinkLocalUnicast() {
				addr = addr.WithZone(ifc.Name)
			}
			all = append(all, addr)
		}
	}
	slices.SortStableFunc(all, func(a, b netip.Addr) int { return addressRank(a) - addressRank(b) })
	return all, nil
}

// addressRank puts link-local addresses last, and otherwise IPv4 before IPv6.
func addressRank(addr netip.Addr) int {
	rank := 0
	if addr.IsLinkLocalUnicast() {
		rank += 2
	}
	if addr.Is6() {
		rank++
	}
	return rank
}
