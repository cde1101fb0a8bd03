package managed_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

var limits = managed.Limits{Window: 4, FrameSize: 100, MaxMessage: 1000}

func newSession() *managed.Session {
	return new(managed.NewSession(limits, managed.Agreement{Version: 1, Features: wire.Packing, Peer: limits}))
}

func frame(h wire.Header, payload int) []byte {
	b := make([]byte, wire.HeaderSize+payload)
	h.Put(b)
	return b
}

func begin(total uint32, payload int) []byte {
	return frame(wire.Header{Kind: wire.Begin, Value: total}, payload)
}

func more(offset uint32, payload int) []byte {
	return frame(wire.Header{Kind: wire.More, Value: offset}, payload)
}

// packed returns messages of those sizes.
func packed(sizes ...int) wire.Packed {
	var messages wire.Packed
	for _, size := range sizes {
		entry := make([]byte, wire.LengthSize+size)
		wire.PutLength(entry)
		messages = append(messages, entry...)
	}
	return messages
}

func pack(sizes ...int) []byte {
	messages := packed(sizes...)
	return frameOf(frame(wire.Header{Kind: wire.Pack, Value: messages.Value(len(sizes))}, 0), messages)
}

func frameOf(header []byte, messages wire.Packed) []byte {
	return append(header, messages[wire.LengthSize:]...)
}

func control(s wire.Signals) []byte {
	return frame(wire.Header{Kind: wire.Control, Value: uint32(s)}, 0)
}

func prefix(written uint32) []byte {
	return frame(wire.Header{Kind: wire.WritePrefix, Value: written}, 0)
}

func nextControl(t *testing.T, s *managed.Session) wire.Header {
	t.Helper()
	require.True(t, s.ControlDue())
	b := make([]byte, wire.HeaderSize)
	s.StampControl(b)
	h, _ := wire.ParseHeader(b)
	return h
}

func receive(t *testing.T, s *managed.Session, f []byte) managed.Meaning {
	t.Helper()
	meaning, err := s.Receive(f)
	require.NoError(t, err)
	return meaning
}

func TestBothEndsAgreeOnVersionAndFeatures(t *testing.T) {
	other := managed.Limits{Window: 9, FrameSize: 1 << 20, MaxMessage: 77}
	generous := limits
	generous.LargestCopy = 64 << 10
	atServer, err := managed.Agree(limits.Offer([]byte("hello")))
	require.NoError(t, err)
	assert.Equal(t, managed.Agreement{Version: 1, Features: wire.KnownFeatures, Peer: limits, UserData: []byte("hello")}, atServer)

	atClient, err := managed.Agree(other.Accept(atServer, nil))
	require.NoError(t, err)
	s := managed.NewSession(generous, atClient)
	assert.Equal(t, 9, s.Credits())
	assert.Equal(t, 64<<10, s.FrameSize(), "a peer's frame size is followed only so far")
}

func TestAnAcceptanceLeavesOutWhatOnlyTheDiallerHas(t *testing.T) {
	a, err := managed.Agree(wire.Hello{Oldest: 1, Newest: 9, Features: ^wire.Features(0), Window: 1, FrameSize: 64}.Encode())
	require.NoError(t, err)
	answer, err := wire.ParseHello(limits.Accept(a, nil))
	require.NoError(t, err)
	assert.Equal(t, wire.KnownFeatures, answer.Features)
	assert.Equal(t, [2]uint8{1, 1}, [2]uint8{answer.Oldest, answer.Newest})

	_, err = managed.Agree([]byte("something else"))
	assert.ErrorIs(t, err, wire.ErrNoHello)
}

func TestWhatFramesMean(t *testing.T) {
	s := newSession()
	for i, step := range []struct {
		frame   []byte
		meaning managed.Meaning
		missing int
	}{
		{begin(0, 0), managed.Whole, 0},
		{begin(250, 100), managed.First, 150},
		{control(wire.Ping), managed.Nothing, 150},
		{more(100, 100), managed.Middle, 50},
		{more(200, 50), managed.Last, 0},
		{control(wire.End), managed.End, 0},
		{control(wire.Leave), managed.Leave, 0},
	} {
		assert.Equal(t, step.meaning, receive(t, s, step.frame), "frame %d", i)
		assert.Equal(t, step.missing, s.Missing(), "frame %d", i)
	}
}

func TestABrokenRuleIsNamedAndEndsTheSession(t *testing.T) {
	whole, ping := begin(1, 1), control(wire.Ping)
	for _, c := range []struct {
		want   string
		frames [][]byte
	}{
		{"shorter than its header", [][]byte{{1, 2, 3}}},
		{"more credits than had been spent", [][]byte{frame(wire.Header{Kind: wire.Begin, Credits: 1}, 0)}},
		{"more credits than had been spent", [][]byte{frame(wire.Header{Kind: wire.Control, ControlCredits: 1}, 0)}},
		{"more frames than it had credits for", [][]byte{whole, whole, whole, whole, whole}},
		{"more control frames", [][]byte{ping, ping, ping, ping, ping}},
		{"unknown kind 9", [][]byte{frame(wire.Header{Kind: 9}, 0)}},
		{"signals 0x20", [][]byte{control(wire.Moving << 1)}},
		{"1 bytes of payload", [][]byte{frame(wire.Header{Kind: wire.Control}, 1)}},
		{"1001 bytes, and Config.MaxMessageSize is 1000", [][]byte{begin(1001, 1)}},
		{"began inside another", [][]byte{begin(9, 1), whole}},
		{"continues a message at byte 0", [][]byte{more(0, 1)}},
		{"continues a message at byte 2", [][]byte{begin(9, 1), more(2, 1)}},
		{"a frame of 0 bytes", [][]byte{begin(9, 0)}},
		{"a frame of 9 bytes, where its message lacks 8", [][]byte{begin(9, 1), more(1, 9)}},
		{"a frame of 1 bytes, where its message lacks 0", [][]byte{begin(0, 1)}},
		{"data after its end", [][]byte{control(wire.End), whole}},
		{"ended twice", [][]byte{control(wire.End), control(wire.End)}},
		{"inside a message", [][]byte{begin(9, 1), control(wire.End)}},
		{"before its end", [][]byte{control(wire.Leave)}},
		{"left twice", [][]byte{control(wire.End | wire.Leave), control(wire.Leave)}},
		{"never sent", [][]byte{control(wire.EndSeen)}},
		{"between the slices", [][]byte{prefix(1), whole}},
		{"inside a message", [][]byte{begin(9, 1), prefix(1)}},
		{"more frames than it had credits for", [][]byte{pack(1, 2), whole, pack(0, 0, 0), whole, pack(1, 2)}},
		{"began inside another", [][]byte{begin(9, 1), pack(1, 2)}},
		{"between the slices", [][]byte{prefix(1), pack(1, 2)}},
		{"data after its end", [][]byte{control(wire.End), pack(1, 2)}},
		{"1001 bytes, and Config.MaxMessageSize is 1000", [][]byte{pack(1000, 1000), pack(1, 1001, 1)}},
		{"do not add up", [][]byte{append(pack(1, 2), 0)}},
		{"above 1 GiB", [][]byte{prefix(1<<30 + 1)}},
	} {
		t.Run(c.want, func(t *testing.T) {
			s, last := newSession(), len(c.frames)-1
			for _, f := range c.frames[:last] {
				receive(t, s, f)
			}
			_, err := s.Receive(c.frames[last])
			require.ErrorContains(t, err, c.want)
			assert.Equal(t, managed.Nothing, receive(t, s, whole))
		})
	}
}

func TestCreditsGetAFrameOfTheirOwnAtHalfTheWindow(t *testing.T) {
	s := newSession()
	receive(t, s, begin(1, 1))
	receive(t, s, begin(200, 100))
	s.Consumed(1)
	require.False(t, s.ControlDue(), "the credit for part of a message is withheld")
	s.Allow(0)
	assert.Equal(t, wire.Header{Kind: wire.Control, Credits: 2}, nextControl(t, s))
	assert.Equal(t, limits.Window, s.Granted())
}

func TestAPackSpendsOneCredit(t *testing.T) {
	s := newSession()
	assert.Equal(t, managed.Several, receive(t, s, pack(1, 0, 30, 4, 5, 6)))
	assert.Equal(t, limits.Window-1, s.Granted())
}

func TestAPackNeedsTheFeature(t *testing.T) {
	s := managed.NewSession(limits, managed.Agreement{Version: 1, Features: wire.KnownFeatures &^ wire.Packing, Peer: limits})
	assert.False(t, s.Packing())
	_, err := s.Receive(pack(1, 2))
	assert.ErrorContains(t, err, "unknown kind 5")
}

func TestASlicedWriteIsReportedWhole(t *testing.T) {
	s := newSession()
	assert.Equal(t, managed.Nothing, receive(t, s, prefix(1000)))
	for _, want := range []uint32{1005, 5} {
		whole, ok, err := s.ReceiveWrite(5)
		require.NoError(t, err)
		require.True(t, ok)
		assert.Equal(t, want, whole)
	}
}

func TestAPingIsSentOnceAndAnyFrameIsHeard(t *testing.T) {
	s := newSession()
	assert.False(t, s.ControlDue())
	s.Ping()
	assert.Equal(t, uint32(wire.Ping), nextControl(t, s).Value)
	assert.False(t, s.ControlDue())
	assert.False(t, s.Heard())
	receive(t, s, control(0))
	assert.True(t, s.TakeHeard())
	assert.False(t, s.Heard())
}

func TestAPingLearnsOfTransfersOnce(t *testing.T) {
	active, passive := newSession(), newSession()
	active.SetTransferring(true)
	receive(t, active, control(wire.Ping))
	require.Equal(t, uint32(wire.Moving), nextControl(t, active).Value)
	receive(t, passive, control(wire.Moving))
	assert.True(t, passive.TakePeerTransferring())
	assert.False(t, passive.TakePeerTransferring())
}
