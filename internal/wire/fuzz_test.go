package wire_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

func FuzzHello(f *testing.F) {
	hello := wire.Hello{Oldest: 1, Newest: 1, Window: 32, FrameSize: 8192, MaxMessage: 64 << 20, UserData: []byte("tenant 7")}.Encode()
	f.Add(hello)
	f.Add(hello[:12])
	f.Add(append(hello, make([]byte, 28)...))
	f.Add(wire.Hello{Oldest: 2, Newest: 9, Window: 1, FrameSize: wire.MinFrameSize}.Encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		h, err := wire.ParseHello(b)
		if err != nil {
			require.Zero(t, h)
			return
		}
		require.LessOrEqual(t, len(h.UserData), wire.MaxUserData)
		require.Len(t, h.UserData, cap(h.UserData), "appending to the user data must not reach what follows it")
		require.Positive(t, h.Window)
		require.GreaterOrEqual(t, h.FrameSize, uint32(wire.MinFrameSize))

		version, err := h.Agree()
		require.Equal(t, h.Oldest <= wire.Version && h.Newest >= wire.OldestVersion, err == nil, "the ranges overlap")
		if err == nil {
			require.LessOrEqual(t, version, min(h.Newest, wire.Version))
			require.GreaterOrEqual(t, version, max(h.Oldest, wire.OldestVersion))
		}

		again, err := wire.ParseHello(append(h.Encode(), 0, 0, 0))
		require.NoError(t, err)
		require.Equal(t, h, again)
	})
}

func FuzzRefusal(f *testing.F) {
	// InfiniBand's reject carries this much, and pads to it.
	const rejectSize = 148
	refusal := wire.Refusal{Reason: wire.Overloaded, Data: []byte("at its limit")}.Encode()
	f.Add(refusal)
	f.Add(refusal[:9])
	f.Add(wire.Refusal{Reason: wire.ByApplication, Data: make([]byte, 200)}.Encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		r, ok := wire.ParseRefusal(b)
		if !ok {
			require.Zero(t, r)
			return
		}
		require.Len(t, r.Data, cap(r.Data), "appending to the data must not reach what follows it")
		encoded := r.Encode()
		require.LessOrEqual(t, len(encoded), rejectSize)
		again, ok := wire.ParseRefusal(append(encoded, make([]byte, rejectSize-len(encoded))...))
		require.True(t, ok)
		require.Equal(t, r.Reason, again.Reason)
		require.Equal(t, r.Data[:len(again.Data)], again.Data)
		require.True(t, len(again.Data) == len(r.Data) || len(encoded) == rejectSize, "data is cut only when it does not fit")
	})
}

func FuzzHeader(f *testing.F) {
	f.Add([]byte{byte(wire.Begin), 1, 0, 16, 0, 0, 0, 2, 'h', 'i'})
	f.Add([]byte{byte(wire.Control), 0, 0, 0, 0, 0, 0, byte(wire.KnownSignals)})
	f.Add([]byte{byte(wire.More)})
	f.Fuzz(func(t *testing.T, frame []byte) {
		h, ok := wire.ParseHeader(frame)
		require.Equal(t, len(frame) >= wire.HeaderSize, ok)
		if ok {
			again := make([]byte, wire.HeaderSize)
			h.Put(again)
			require.Equal(t, frame[:wire.HeaderSize], again)
		}
	})
}

func FuzzPack(f *testing.F) {
	good := pack(wire.Header{Credits: 1}, []byte("one"), nil, make([]byte, 300))
	f.Add(good)
	f.Add(good[:len(good)-1])
	f.Add(append(good, 0, 0))
	f.Add(pack(wire.Header{}, make([][]byte, wire.MaxPacked)...))
	f.Fuzz(func(t *testing.T, frame []byte) {
		h, ok := wire.ParseHeader(frame)
		if !ok || h.Kind != wire.Pack || len(frame) >= 64<<10 {
			return
		}
		if _, err := wire.CheckPack(frame); err == nil {
			require.Equal(t, frame, pack(h, unpack(t, frame)...))
		}
	})
}

func FuzzDescriptor(f *testing.F) {
	f.Add(wire.Descriptor{Rights: 3, Key: 0xfeed, Addr: 0x7f00_0000_0000, Length: 4096}.Append(nil))
	f.Add(wire.Descriptor{Addr: math.MaxUint64, Length: 2}.Append(nil))
	f.Add([]byte{2})
	f.Fuzz(func(t *testing.T, b []byte) {
		d, err := wire.ParseDescriptor(b)
		if err != nil {
			require.Zero(t, d)
			return
		}
		require.LessOrEqual(t, d.Length, math.MaxUint64-d.Addr, "the region ends within memory")
		again := d.Append(nil)
		// Bytes 2 and 3 are reserved, and ignored.
		copy(again[2:4], b[2:4])
		require.Equal(t, b, again)
	})
}
