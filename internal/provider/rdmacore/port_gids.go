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
	"strings"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// interfaceIDOffset is where a GID's subnet prefix ends, and its interface id begins.
const interfaceIDOffset = 8

// maxGIDs is how many rows of a GID table an address handle can name, since its index has 8 bits.
const maxGIDs = 256

// gidRow is a row of a GID table, with the index of its network interface, or 0 if it has none.
type gidRow struct {
	provider.GIDEntry
	ifindex int
}

// queryGIDs gets a port's GID table from libibverbs. It reports false if that fails, as it always
// does before rdma-core 32.
func (d *device) queryGIDs(port uint8, tableLength int) (rows []gidRow, ok bool) {
	entries := make([]C.struct_ibv_gid_entry, max(tableLength, 1)*d.info.Ports)
	n := C.rl_query_gid_table(d.raw, &entries[0], C.size_t(len(entries)))
	if n < 0 {
		return nil, false
	}
	for _, entry := range entries[:n] {
		if entry.port_num == C.uint32_t(port) && entry.gid_index < maxGIDs {
			rows = append(rows, gidRow{
				GIDEntry: provider.GIDEntry{
					Index: uint8(entry.gid_index),
					GID:   *(*provider.GID)(unsafe.Pointer(&entry.gid)),
					Type:  provider.GIDType(entry.gid_type),
				},
				ifindex: int(entry.ndev_ifindex),
			})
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
		if err != nil {
			continue
		}
		// On InfiniBand and RoCE, a row whose interface id is zero is unused.
		hasNoInterfaceID := bytes.Equal(gid.AsSlice()[interfaceIDOffset:], make([]byte, 8))
		if hasNoInterfaceID && d.info.Transport == provider.TransportIB {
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

// belongsTo reports whether the row is for the given network interface.
func (row gidRow) belongsTo(ifc net.Interface, transport provider.Transport) bool {
	const ethernetLength, ipoibLength = 6, 20
	hardware := ifc.HardwareAddr
	switch {
	case row.ifindex != 0:
		return row.ifindex == ifc.Index
	case transport == provider.TransportIWARP:
		// An iWARP GID starts with the MAC address.
		return len(hardware) == ethernetLength && bytes.HasPrefix(row.GID[:], hardware)
	default:
		// An IPoIB hardware address and the GID both end with the port's GUID.
		return len(hardware) == ipoibLength && bytes.HasSuffix(hardware, row.GID[interfaceIDOffset:])
	}
}
