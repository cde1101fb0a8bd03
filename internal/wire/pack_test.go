package wire_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// pack returns a frame that has the messages, and the credits of h.
func pack(h wire.Header, messages ...[]byte) []byte {
	const start = wire.HeaderSize - wire.LengthSize
	frame := make([]byte, 64<<10)
	packed := wire.Packed(frame[start:start])
	for _, m := range messages {
		end := len(packed)
		packed = packed[:end+wire.LengthSize+len(m)]
		copy(wire.PutLength(packed[end:]), m)
	}
	h.Kind, h.Value = wire.Pack, packed.Value(len(messages))
	h.Put(frame)
	return frame[:start+len(packed)]
}

// unpack returns the messages of a good pack, and checks what is said about them.
func unpack(t *testing.T, frame []byte) (messages [][]byte) {
	t.Helper()
	claimedLongest, err := wire.CheckPack(frame)
	require.NoError(t, err)
	packed, count, bytes := wire.PackedIn(frame)
	longest := 0
	for offset := 0; offset > 0 || messages == nil; {
		var m []byte
		m, offset = packed.At(offset)
		require.Len(t, m, cap(m), "appending to a message must not reach the next")
		messages, longest, bytes = append(messages, m), max(longest, len(m)), bytes-len(m)
	}
	require.Len(t, messages, count)
	require.Zero(t, bytes)
	require.EqualValues(t, longest, claimedLongest)
	return messages
}

func TestAMalformedPackIsRefused(t *testing.T) {
	for name, c := range map[string]struct{ frame, want string }{
		"no message":             {"05000000 0000 0000", "claims 0 messages"},
		"one message":            {"05000000 0001 0001 61", "claims 1 messages"},
		"too many":               {"05000000 0101 0000", "claims 257 messages"},
		"a message is missing":   {"05000000 0003 0001 61 0001 62", "do not add up"},
		"a message is left over": {"05000000 0002 0001 61 0001 62 0000", "do not add up"},
		"a byte is left over":    {"05000000 0002 0001 61 0001 62 00", "do not add up"},
		"half a length":          {"05000000 0002 0001 61 00", "do not add up"},
		"the first is too long":  {"05000000 0002 ffff 61 0001 62", "do not add up"},
		"the last is too long":   {"05000000 0002 0001 61 0002 62", "do not add up"},
	} {
		_, err := wire.CheckPack(golden(t, c.frame))
		assert.ErrorContains(t, err, c.want, name)
	}
}
