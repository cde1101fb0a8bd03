package wire_test

import (
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// The bytes in this file are released. Never change them: add a version.

func golden(t *testing.T, text string) []byte {
	t.Helper()
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(t, err)
	return b
}

func TestHelloVersion1(t *testing.T) {
	hello := wire.Hello{Oldest: 1, Newest: 1, Window: 32, FrameSize: 8192, MaxMessage: 64 << 20, UserData: []byte("hi")}
	encoded := golden(t, "52444c48 01 01 14 02 0000 0020 00002000 04000000 6869")
	assert.Equal(t, encoded, hello.Encode())
	for _, form := range [][]byte{
		encoded,
		append(encoded, make([]byte, 34)...),
		golden(t, "52444c48 01 01 18 02 0000 0020 00002000 04000000 ffffffff 6869"),
	} {
		parsed, err := wire.ParseHello(form)
		require.NoError(t, err)
		assert.Equal(t, hello, parsed, "padding and later fields are ignored")
	}
}

func TestHelloWithAPacketSize(t *testing.T) {
	hello := wire.Hello{
		Oldest: 1, Newest: 1, Features: wire.LongTransfers | wire.PacketSizes,
		Window: 32, FrameSize: 8192, MaxMessage: 64 << 20, PacketSize: 1024, UserData: []byte("hi"),
	}
	encoded := golden(t, "52444c48 01 01 16 02 0003 0020 00002000 04000000 0400 6869")
	assert.Equal(t, encoded, hello.Encode())
	parsed, err := wire.ParseHello(encoded)
	require.NoError(t, err)
	assert.Equal(t, hello, parsed)

	parsed, err = wire.ParseHello(golden(t, "52444c48 01 01 14 02 0003 0020 00002000 04000000 0400"))
	require.NoError(t, err)
	assert.Zero(t, parsed.PacketSize, "the user's data is not taken for one")
	_, err = wire.ParseHello(golden(t, "52444c48 01 01 16 00 0003 0020 00002000 04000000 05dc"))
	require.ErrorContains(t, err, "packets of 1500 bytes")
}

func TestRefusalVersion1(t *testing.T) {
	for reason, code := range map[wire.Reason]string{
		wire.ByApplication: "01", wire.NotManaged: "02", wire.BadHello: "03", wire.Overloaded: "04", wire.ShuttingDown: "05",
	} {
		refusal, encoded := wire.Refusal{Reason: reason, Data: []byte("no")}, golden(t, "52444c52 01"+code+"02 6e6f")
		assert.Equal(t, encoded, refusal.Encode())
		parsed, ok := wire.ParseRefusal(append(encoded, 0, 0))
		require.True(t, ok)
		assert.Equal(t, refusal, parsed)
	}
}

func TestFrameHeaderVersion1(t *testing.T) {
	assert.Equal(t, 4, wire.ControlWindow)
	for text, header := range map[string]wire.Header{
		"01 02 0304 00010000": {Kind: wire.Begin, ControlCredits: 2, Credits: 0x304, Value: 65536},
		"02 00 0000 00002000": {Kind: wire.More, Value: 8192},
		"03 00 0010 00000001": {Kind: wire.Control, Credits: 16, Value: uint32(wire.Ping)},
		"03 00 0000 00000002": {Kind: wire.Control, Value: uint32(wire.End)},
		"03 00 0000 00000004": {Kind: wire.Control, Value: uint32(wire.Leave)},
		"03 00 0000 00000008": {Kind: wire.Control, Value: uint32(wire.EndSeen)},
	} {
		encoded := make([]byte, wire.HeaderSize)
		header.Put(encoded)
		assert.Equal(t, golden(t, text), encoded)
		parsed, ok := wire.ParseHeader(encoded)
		require.True(t, ok)
		assert.Equal(t, header, parsed)
	}
}

func TestPackVersion1(t *testing.T) {
	assert.EqualValues(t, 8, wire.Packing)
	assert.Equal(t, 256, wire.MaxPacked)
	encoded := golden(t, "05 02 0304 0003 0002 6869 0000 0003 796f75")
	assert.Equal(t, encoded, pack(wire.Header{ControlCredits: 2, Credits: 0x304}, []byte("hi"), nil, []byte("you")))
	assert.Equal(t, [][]byte{[]byte("hi"), {}, []byte("you")}, unpack(t, encoded))
}

func TestDescriptorVersion1(t *testing.T) {
	descriptor := wire.Descriptor{Rights: 3, Key: 0xaabbccdd, Addr: 0x7f0000001000, Length: 4096}
	encoded := golden(t, "01 03 0000 aabbccdd 00007f0000001000 0000000000001000")
	assert.Equal(t, encoded, descriptor.Append(nil))
	parsed, err := wire.ParseDescriptor(encoded)
	require.NoError(t, err)
	assert.Equal(t, descriptor, parsed)
}
