package datagram_test

import (
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
)

func spaceless(text string) string { return strings.ReplaceAll(text, " ", "") }

func header(dest string) datagram.Header {
	return datagram.Header{
		DestQP: 0xffffff, SourceQP: 0x018000, QKey: 0x01234567, HasImmediate: true, Immediate: 7,
		TrafficClass: 0x20, HopLimit: 64, DestGID: netip.MustParseAddr(dest).As16(),
	}
}

func TestGoldenHeader(t *testing.T) {
	want := header("239.1.2.3")
	wire := append(want.Append(nil), "hi"...)
	assert.Equal(t, spaceless("726c 01 01 01 20 40 00 00ffffff 00018000 01234567 00000007 00000000000000000000ffffef010203 6869"), hex.EncodeToString(wire))
	var got datagram.Header
	payload, err := got.Parse(wire)
	require.NoError(t, err)
	assert.Equal(t, want, got)
	assert.Equal(t, "hi", string(payload))
}

func TestGoldenGRH(t *testing.T) {
	v4, v6 := header("239.1.2.3"), header("ff05::9")
	assert.Equal(t, strings.Repeat("00", 20)+spaceless("4520 003c 0000 4000 4011 ca8b 7f000001 ef010203"),
		hex.EncodeToString(v4.AppendGRH(nil, netip.MustParseAddr("127.0.0.1"), 2)))
	assert.Equal(t, spaceless("62000000 0028 11 40 00000000000000000000000000000001 ff050000000000000000000000000009"),
		hex.EncodeToString(v6.AppendGRH(nil, netip.IPv6Loopback(), 2)))
}

func goldenLookups() map[string]datagram.Lookup {
	return map[string]datagram.Lookup{
		"726c 01 02 00 02 0111 0000000000000009 00000000 00000000 6869": {Space: 0x111, Token: 9, PrivateData: []byte("hi")},
		"726c 01 03 02 02 0111 0000000000000009 00018000 01234567 6e6f": {
			Reply: true, Outcome: datagram.Rejected, Space: 0x111, Token: 9, QP: 0x018000, QKey: 0x01234567, PrivateData: []byte("no"),
		},
	}
}

func TestGoldenLookups(t *testing.T) {
	for text, want := range goldenLookups() {
		wire := want.Append(nil)
		assert.Equal(t, spaceless(text)+strings.Repeat("00", 178), hex.EncodeToString(wire))
		got, err := datagram.ParseLookup(wire, want.Reply)
		require.NoError(t, err)
		assert.Equal(t, want, got)
		_, err = datagram.ParseLookup(wire, !want.Reply)
		assert.ErrorIs(t, err, datagram.ErrMalformed)
	}
}

// FuzzParse checks that whatever decodes encodes to something that decodes alike.
func FuzzParse(f *testing.F) {
	seed := header("239.1.2.3")
	f.Add(append(seed.Append(nil), "hi"...))
	for _, lookup := range goldenLookups() {
		f.Add(lookup.Append(nil))
	}
	f.Fuzz(func(t *testing.T, packet []byte) {
		var h, again datagram.Header
		if payload, err := h.Parse(packet); err == nil {
			_, err = again.Parse(h.Append(nil))
			require.NoError(t, err)
			require.Equal(t, h, again)
			require.Len(t, h.AppendGRH(nil, netip.AddrFrom4([4]byte{127, 0, 0, 1}), len(payload)), datagram.GRHSize)
		}
		for _, reply := range []bool{false, true} {
			if lookup, err := datagram.ParseLookup(packet, reply); err == nil {
				again, err := datagram.ParseLookup(lookup.Append(nil), reply)
				require.NoError(t, err)
				require.Equal(t, lookup, again)
			}
		}
	})
}
