//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// gidRow is a row of a GID table, and its interface's index if it has one.
type gidRow struct {
	provider.GIDEntry
	ifindex int
}

// portReadingLasts spares a burst of handshakes a query each, which takes a NIC several firmware commands and on RoCE
// the kernel's lock for all interfaces. A handshake that misses a change so fares as one that came just before it.
const portReadingLasts = 20 * time.Millisecond

// portReading is what a handshake needs to know of a port.
type portReading struct {
	number    uint8
	state     provider.PortState
	activeMTU int
	taken     time.Time
}

// recentPort reads a port, unless it has just been found active.
func (d *device) recentPort(number uint8) (portReading, error) {
	if last := d.lastActivePort.Load(); last != nil && last.number == number && time.Since(last.taken) < portReadingLasts {
		return *last, nil
	}
	if err := d.hold(); err != nil {
		return portReading{}, err
	}
	defer d.release()
	taken := time.Now()
	attr, err := d.queryPort(number)
	reading := portReading{number, provider.PortState(attr.state), mtuBytes(attr.active_mtu), taken}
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
	if err := inRange("the port number", int(number), 1, d.info.Ports); err != nil {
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
		MaxMTU:         mtuBytes(max(attr.max_mtu, attr.active_mtu)), // siw can report less than is active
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
	err = returned(C.rl_ibv_query_port(d.c, C.uint8_t(number), &attr))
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

// linkLayer reads "unspecified" as InfiniBand, as old kernels meant it.
func linkLayer(attr *C.struct_ibv_port_attr) provider.LinkLayer {
	return max(provider.LinkLayer(attr.link_layer), provider.LinkInfiniBand)
}

// maxGIDs is how much of a table an address handle can name.
const maxGIDs = 256

func (d *device) queryGIDs(port uint8, tableLength int) (rows []gidRow, ok bool) {
	entries := make([]C.struct_ibv_gid_entry, max(tableLength, 1)*d.info.Ports)
	n := C.rl_query_gid_table(d.c, &entries[0], C.size_t(len(entries)))
	if n < 0 {
		return nil, false
	}
	for _, entry := range entries[:n] {
		if entry.port_num == C.uint32_t(port) && entry.gid_index < maxGIDs {
			rows = append(rows, gidRow{provider.GIDEntry{
				Index: uint8(entry.gid_index),
				GID:   *(*provider.GID)(unsafe.Pointer(&entry.gid)),
				Type:  provider.GIDType(entry.gid_type),
			}, int(entry.ndev_ifindex)})
		}
	}
	return rows, true
}

// readGIDs gets the table from sysfs, for a libibverbs that cannot query it.
func (d *device) readGIDs(port uint8, tableLength int) (rows []gidRow) {
	for index := range min(tableLength, maxGIDs) {
		read := func(dir string) string {
			text, _ := os.ReadFile(fmt.Sprintf("%s/ports/%d/%s/%d", d.sysfs, port, dir, index))
			return strings.TrimSpace(string(text))
		}
		gid, err := netip.ParseAddr(read("gids"))
		if err != nil || bytes.Equal(gid.AsSlice()[8:], make([]byte, 8)) && d.info.Transport == provider.TransportIB {
			continue
		}
		row := gidRow{GIDEntry: provider.GIDEntry{Index: uint8(index), GID: gid.As16()}}
		if ifc, err := net.InterfaceByName(read("gid_attrs/ndevs")); err == nil {
			row.ifindex = ifc.Index
		}
		if read("gid_attrs/types") == "RoCE v2" {
			row.Type = provider.GIDRoCEv2
		} else if row.ifindex != 0 && d.info.Transport == provider.TransportIB {
			row.Type = provider.GIDRoCEv1
		}
		rows = append(rows, row)
	}
	return rows
}

func (row gidRow) belongsTo(ifc net.Interface, transport provider.Transport) bool {
	const ethernetLength, ipoibLength = 6, 20
	switch hardware := ifc.HardwareAddr; {
	case row.ifindex != 0:
		return row.ifindex == ifc.Index
	case transport == provider.TransportIWARP: // the GID starts with the MAC address
		return len(hardware) == ethernetLength && bytes.HasPrefix(row.GID[:], hardware)
	default: // an IPoIB hardware address ends with the port's GUID, as the GID does
		return len(hardware) == ipoibLength && bytes.HasSuffix(hardware, row.GID[8:])
	}
}

// addressesOf lists IPv4 addresses first and link-local ones last.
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
	rank := func(addr netip.Addr) int { return int(2*flag(addr.IsLinkLocalUnicast()) + flag(addr.Is6())) }
	slices.SortStableFunc(all, func(a, b netip.Addr) int { return rank(a) - rank(b) })
	return all, nil
}
