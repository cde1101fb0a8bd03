package managed_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

// FuzzFrames gives a session any frames, each behind a byte with its length, and never returns a credit.
func FuzzFrames(f *testing.F) {
	own := managed.Limits{Window: 4, FrameSize: 255, MaxMessage: 40}
	for _, frames := range [][][]byte{
		{pack(1, 0, 40), begin(3, 3), control(wire.Ping), pack(0, 0), control(wire.End)},
		{begin(30, 10), more(10, 20), pack(2, 41)},
		{begin(30, 10), pack(1, 1)},
		{prefix(7), pack(1, 1)},
	} {
		var stream []byte
		for _, frame := range frames {
			stream = append(append(stream, byte(len(frame))), frame...)
		}
		f.Add(stream)
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		s := managed.NewSession(own, managed.Agreement{Features: wire.KnownFeatures, Peer: own})
		kept, broken := 0, false
		for len(stream) > 0 {
			end := min(1+int(stream[0]), len(stream))
			frame, unfinished, ended := stream[1:end], s.Missing() > 0, s.PeerEnded()
			stream = stream[end:]
			meaning, err := s.Receive(frame)
			broken = broken || err != nil
			require.False(t, broken && meaning != managed.Nothing, "a frame counts after an error")
			if meaning != managed.Whole && meaning != managed.Several {
				continue
			}
			kept++
			require.LessOrEqual(t, kept, own.Window, "the window does not bound the frames that wait")
			require.False(t, unfinished || ended, "a message is out of place")
			for _, size := range sizesIn(frame, meaning) {
				require.LessOrEqual(t, size, own.MaxMessage)
			}
		}
	})
}

// sizesIn returns the lengths of the whole messages in a frame.
func sizesIn(frame []byte, meaning managed.Meaning) (sizes []int) {
	if meaning == managed.Whole {
		return []int{len(frame) - wire.HeaderSize}
	}
	packed, _, _ := wire.PackedIn(frame)
	for offset := 0; offset > 0 || sizes == nil; {
		var message []byte
		message, offset = packed.At(offset)
		sizes = append(sizes, len(message))
	}
	return sizes
}
