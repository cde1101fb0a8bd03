package rpc

import (
	"encoding/binary"
	"math"
	"net/netip"
	"slices"
)

// This file encodes and parses the bodies of kindAddresses and kindConns.

const (
	// maxAddresses is the most addresses that a server lists.
	maxAddresses = 128
	// An encoded address is a port's number (2 bytes), a listener's port (2) and an IP address
	// (16).
	addressSize = 20
	// An encoded connection is its number and its device's.
	connSize = 2 * numberSize
	// railsMessageLimit is the least Conn.MaxMessageSize with rails. It fits either list.
	railsMessageLimit = 4 << 10
)

// connNumber is a client's name for a connection. It counts a session's dials, from 0.
type connNumber uint32

// stillDialling stands in kindConns for the device of a connection that has not opened.
const stillDialling deviceNumber = math.MaxUint32

// listedConn is a connection that its client has not ended.
type listedConn struct {
	number connNumber
	device deviceNumber
}

func encodeConns(conns []listedConn) (b []byte) {
	for _, conn := range conns {
		b = binary.BigEndian.AppendUint32(b, uint32(conn.number))
		b = binary.BigEndian.AppendUint32(b, uint32(conn.device))
	}
	return b
}

func parseConns(b []byte) (conns []listedConn, _ error) {
	if len(b)%connSize != 0 || len(b) > maxSessionConns*connSize {
		return nil, violation("a list of connections with %d bytes", len(b))
	}
	for item := range slices.Chunk(b, connSize) {
		conns = append(conns, listedConn{
			number: connNumber(binary.BigEndian.Uint32(item)),
			device: deviceNumber(binary.BigEndian.Uint32(item[numberSize:])),
		})
	}
	return conns, nil
}

func encodeAddresses(addresses []portAddress) (b []byte) {
	for _, address := range addresses {
		b = binary.BigEndian.AppendUint16(b, uint16(address.port))
		b = binary.BigEndian.AppendUint16(b, address.Port())
		ip := address.Addr().As16()
		b = append(b, ip[:]...)
	}
	return b
}

func parseAddresses(b []byte) (addresses []portAddress, _ error) {
	if len(b)%addressSize != 0 || len(b) > maxAddresses*addressSize {
		return nil, violation("a list of addresses with %d bytes", len(b))
	}
	for item := range slices.Chunk(b, addressSize) {
		ip := netip.AddrFrom16([16]byte(item[4:])).Unmap()
		addresses = append(addresses, portAddress{
			AddrPort: netip.AddrPortFrom(ip, binary.BigEndian.Uint16(item[2:])),
			port:     portNumber(binary.BigEndian.Uint16(item)),
		})
	}
	return addresses, nil
}
