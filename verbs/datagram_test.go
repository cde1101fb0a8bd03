package verbs_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/verbs"
)

func gid(addr string) verbs.GID { return netip.MustParseAddr(addr).As16() }

// ipv4Header goes from 192.0.2.2 to 192.0.2.1, with TOS 0x6a and TTL 63, after 20 bytes of junk.
func ipv4Header(junk byte) []byte {
	ip, _ := hex.DecodeString("456a004000004000" + "3f11b73f" + "c0000202" + "c0000201")
	return append(bytes.Repeat([]byte{junk}, 20), ip...)
}

// globalHeader has traffic class 0x28, flow label 0x12345 and hop limit 9.
func globalHeader(next byte, from, to string) []byte {
	source, destination := gid(from), gid(to)
	return slices.Concat([]byte{0x62, 0x81, 0x23, 0x45, 0, 0, next, 9}, source[:], destination[:])
}

const udp, infiniBand = 17, 0x1B

var (
	received = verbs.Completion{Opcode: verbs.CompletedRecv, Flags: verbs.WithGRH, SourceLID: 7, ServiceLevel: 2, PathBits: 1}
	rocePort = verbs.PortInfo{Number: 1, LinkLayer: verbs.LinkEthernet, GIDs: []verbs.GIDEntry{
		{Index: 0, GID: gid("fe80::1"), Type: verbs.GIDRoCEv1},
		{Index: 1, GID: gid("fe80::1"), Type: verbs.GIDRoCEv2},
		{Index: 2, GID: gid("198.51.100.1"), Type: verbs.GIDRoCEv2},
		{Index: 4, GID: gid("192.0.2.1"), Type: verbs.GIDRoCEv1},
		{Index: 5, GID: gid("192.0.2.1"), Type: verbs.GIDRoCEv2},
		{Index: 7, GID: gid("fd00::1"), Type: verbs.GIDRoCEv2},
	}}
)

func TestParseUDHeader(t *testing.T) {
	v4 := verbs.UDHeader{Source: gid("192.0.2.2"), Destination: gid("192.0.2.1"), Type: verbs.GIDRoCEv2, TrafficClass: 0x6a, HopLimit: 63}
	global := func(from string, kind verbs.GIDType) verbs.UDHeader {
		return verbs.UDHeader{Source: gid(from), Destination: gid("fd00::1"), Type: kind, TrafficClass: 0x28, FlowLabel: 0x12345, HopLimit: 9}
	}
	for name, c := range map[string]struct {
		raw  []byte
		want verbs.UDHeader
	}{
		"IPv4":                           {ipv4Header(0), v4},
		"IPv4 after junk that says IPv6": {ipv4Header(0x60), v4},
		"IPv6":                           {globalHeader(udp, "fd00::2", "fd00::1"), global("fd00::2", verbs.GIDRoCEv2)},
		"IPv6 whose source says IPv4":    {globalHeader(udp, "fd00::4500:2", "fd00::1"), global("fd00::4500:2", verbs.GIDRoCEv2)},
		"GRH":                            {globalHeader(infiniBand, "fe80::2", "fd00::1"), global("fe80::2", verbs.GIDInfiniBand)},
	} {
		got, err := verbs.ParseUDHeader(c.raw)
		require.NoError(t, err, name)
		assert.Equal(t, c.want, got, name)
	}
	_, err := verbs.ParseUDHeader(ipv4Header(0)[:39])
	assert.ErrorContains(t, err, "shorter")
	_, err = verbs.ParseUDHeader(make([]byte, 40))
	assert.ErrorContains(t, err, "neither")
}

func TestReplyPathLeavesFromTheRightGID(t *testing.T) {
	toGroup := ipv4Header(0)
	copy(toGroup[36:], []byte{239, 1, 1, 1})
	for name, c := range map[string]struct {
		raw   []byte
		peer  string
		index uint8
	}{
		"IPv4":       {ipv4Header(0), "192.0.2.2", 5},
		"IPv4 group": {toGroup, "192.0.2.2", 5},
		"IPv6 group": {globalHeader(udp, "fd00::2", "ff05::9"), "fd00::2", 7},
		"link-local": {globalHeader(udp, "fe80::2", "ff02::9"), "fe80::2", 1},
		"as dialled": {globalHeader(udp, "fd00::2", "fe80::1"), "fd00::2", 1},
		"RoCEv1":     {globalHeader(infiniBand, "fe80::2", "fe80::1"), "fe80::2", 0},
	} {
		path, err := rocePort.ReplyPath(received, c.raw)
		require.NoError(t, err, name)
		assert.Equal(t, []any{true, gid(c.peer), c.index}, []any{path.Global, path.DestGID, path.SourceGIDIndex}, name)
		assert.Zero(t, testing.AllocsPerRun(10, func() { _, _ = rocePort.ReplyPath(received, c.raw) }), name)
	}
	_, err := rocePort.ReplyPath(verbs.Completion{}, ipv4Header(0))
	assert.ErrorContains(t, err, "not that of a received datagram")
}

func TestInfiniBandRepliesByLID(t *testing.T) {
	port := verbs.PortInfo{Number: 2, LinkLayer: verbs.LinkInfiniBand, GIDs: []verbs.GIDEntry{{GID: gid("fe80::1")}}}
	local := received
	local.Flags = 0
	path, err := port.ReplyPath(local, make([]byte, 40))
	require.NoError(t, err)
	assert.Equal(t, verbs.AHAttr{Port: 2, DestLID: 7, ServiceLevel: 2, SourcePathBits: 1}, path)

	path, err = port.ReplyPath(received, globalHeader(infiniBand, "fe80::2", "ff12::9"))
	require.NoError(t, err)
	assert.Equal(t, []any{uint16(7), true, gid("fe80::2")}, []any{path.DestLID, path.Global, path.DestGID})

	_, err = port.PathTo(netip.MustParseAddr("192.0.2.2"))
	assert.ErrorIs(t, err, errors.ErrUnsupported)
}

func TestPathToPrefersThePeersSubnet(t *testing.T) {
	for addr, index := range map[string]uint8{"192.0.2.9": 5, "198.51.100.9": 2, "::ffff:192.0.2.9": 5, "2001:db8::9": 7, "fe80::9": 1} {
		path, err := rocePort.PathTo(netip.MustParseAddr(addr))
		require.NoError(t, err)
		assert.Equal(t, index, path.SourceGIDIndex, addr)
	}
	_, err := rocePort.PathTo(netip.Addr{})
	assert.ErrorIs(t, err, syscall.EINVAL)
	_, err = new(verbs.PortInfo).PathTo(netip.MustParseAddr("192.0.2.9"))
	assert.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
}

func FuzzParseUDHeader(f *testing.F) {
	f.Add(ipv4Header(0x60))
	f.Add(globalHeader(udp, "fd00::2", "fd00::1"))
	f.Add(globalHeader(infiniBand, "fe80::2", "ff12::1"))
	f.Add([]byte{0x60})
	f.Fuzz(func(t *testing.T, raw []byte) {
		header, err := verbs.ParseUDHeader(raw)
		path, pathErr := rocePort.ReplyPath(received, raw)
		if err != nil {
			require.Error(t, pathErr)
			return
		}
		require.NoError(t, pathErr)
		require.Equal(t, header.Source, path.DestGID)
		require.True(t, bytes.Equal(header.Source[:], raw[8:24]) || bytes.Equal(header.Source[12:], raw[32:36]))
		require.Equal(t, raw[36:40], header.Destination[12:])
		alone, err := verbs.ParseUDHeader(raw[:verbs.UDHeaderSize])
		require.NoError(t, err)
		require.Equal(t, header, alone, "the payload changed the header")
	})
}
