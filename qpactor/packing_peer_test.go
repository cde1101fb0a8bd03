package qpactor_test

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// scriptedPeer speaks the managed protocol over a raw connection, so that a test chooses each frame and sees each one.
type scriptedPeer struct {
	t   *testing.T
	raw *qpactor.Conn
	// frames is what the connection under test has sent.
	frames chan []byte
	// owed is the credits that the next control frame returns, and controlSpent counts such frames until their own credits are back.
	owed         wire.Header
	controlSpent uint8
}

// packingHello has a window of one frame, so that messages soon have to wait.
func packingHello() wire.Hello {
	return wire.Hello{Oldest: 1, Newest: 1, Features: wire.KnownFeatures, Window: 1, FrameSize: 4 << 10, MaxMessage: 1 << 20}
}

// connectScripted returns a scripted peer, and the open connection on l that it talks to. It replaces the handler's OnOpen.
func connectScripted(t *testing.T, l *loop.Loop, hello wire.Hello, config qpactor.Config, handler qpactor.Handler) (*scriptedPeer, *qpactor.Conn) {
	t.Helper()
	opened, frames := make(chan *qpactor.Conn, 1), rig.NewRecorder()
	handler.OnOpen = func(c *qpactor.Conn) { opened <- c }
	asRaw := qpactor.Config{
		Raw: true, PrivateData: hello.Encode(),
		RecvSize: wire.HeaderSize + int(hello.FrameSize), RecvDepth: 2 * (int(hello.Window) + wire.ControlWindow),
	}
	raw := rig.Dial(t, rig.NewLoop(t, loop.Config{}), rig.Listen(t, l, config, handler), asRaw, frames.Handler())
	t.Cleanup(func() { raw.Abort(nil) })
	p := &scriptedPeer{t: t, raw: raw, frames: frames.Messages}
	p.creditsReturned()
	return p, testenv.Receive(t, opened, "OnOpen")
}

// skipPackRulesInGuest is for a test of what happens between the messages of a pack, in which the device has no part.
func skipPackRulesInGuest(t *testing.T) {
	t.Helper()
	if testenv.InGuest() {
		t.Skip("this cannot differ by stack")
	}
}

// packOf returns a frame that has the messages.
func packOf(messages ...[]byte) []byte {
	if len(messages) == 1 {
		return append(frame(wire.Header{Kind: wire.Begin, Value: uint32(len(messages[0]))}, 0), messages[0]...)
	}
	var packed wire.Packed
	for _, m := range messages {
		packed = append(binary.BigEndian.AppendUint16(packed, uint16(len(m))), m...)
	}
	return append(frame(wire.Header{Kind: wire.Pack, Value: packed.Value(len(messages))}, 0), packed[wire.LengthSize:]...)
}

// numberedUpTo returns the messages from 0 up to count, each of size bytes.
func numberedUpTo(count, size int) (messages [][]byte) {
	for i := range count {
		messages = append(messages, append(numbered(i), testenv.Pattern(i, size-8)...))
	}
	return messages
}

func (p *scriptedPeer) send(frame []byte) {
	p.t.Helper()
	require.NoError(p.t, p.raw.Send(frame))
}

func (p *scriptedPeer) sendControl(signals wire.Signals) {
	p.t.Helper()
	p.owed.Kind, p.owed.Value = wire.Control, uint32(signals)
	p.send(frame(p.owed, 0))
	p.owed = wire.Header{}
	p.controlSpent++
}

// grant returns one data credit, as soon as it can.
func (p *scriptedPeer) grant() {
	p.t.Helper()
	p.owed.Credits++
	p.returnCredits()
}

func (p *scriptedPeer) returnCredits() {
	p.t.Helper()
	if p.owed.Credits > 0 && p.controlSpent < wire.ControlWindow {
		p.sendControl(0)
	}
}

func (p *scriptedPeer) nextFrame() (wire.Header, []byte) {
	p.t.Helper()
	frame := testenv.Receive(p.t, p.frames, "a frame")
	h, ok := wire.ParseHeader(frame)
	require.True(p.t, ok)
	if h.Kind == wire.Control {
		p.owed.ControlCredits++
	}
	p.controlSpent -= h.ControlCredits
	p.returnCredits()
	return h, frame
}

// creditsReturned pings a connection that sends no messages, and returns the data credits that it has given back since the last call.
func (p *scriptedPeer) creditsReturned() (credits int) {
	p.t.Helper()
	p.sendControl(wire.Ping)
	for {
		h, _ := p.nextFrame()
		require.Equal(p.t, wire.Control, h.Kind)
		credits += int(h.Credits)
		if h.ControlCredits > 0 {
			return credits
		}
	}
}

// nextMessages returns the whole messages that the next data frame has.
func (p *scriptedPeer) nextMessages() (messages [][]byte) {
	p.t.Helper()
	h, frame := p.nextFrame()
	for h.Kind == wire.Control {
		h, frame = p.nextFrame()
	}
	if h.Kind == wire.Begin {
		require.Len(p.t, frame, wire.HeaderSize+int(h.Value))
		return [][]byte{frame[wire.HeaderSize:]}
	}
	require.Equal(p.t, wire.Pack, h.Kind)
	_, err := wire.CheckPack(frame)
	require.NoError(p.t, err)
	packed, _, _ := wire.PackedIn(frame)
	for offset := 0; offset > 0 || messages == nil; {
		var message []byte
		message, offset = packed.At(offset)
		messages = append(messages, message)
	}
	return messages
}

// take checks that just those messages come, with a credit for each frame, and returns the number of frames.
func (p *scriptedPeer) take(want [][]byte) (frames int) {
	p.t.Helper()
	for ; len(want) > 0; frames++ {
		got := p.nextMessages()
		require.LessOrEqual(p.t, len(got), len(want))
		require.Equal(p.t, want[:len(got)], got)
		want = want[len(got):]
		p.grant()
	}
	return frames
}
