package managed_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

const (
	kib       = 1 << 10
	wideFrame = 8 * kib
)

// link is a sender and a receiver whose frames arrive at once.
type link struct {
	t        *testing.T
	from, to managed.Session
	offset   uint32
}

func newLink(t *testing.T, features wire.Features) *link {
	wide := managed.Limits{Window: 64, FrameSize: wideFrame, MaxMessage: 1 << 30}
	s := managed.NewSession(wide, managed.Agreement{Features: features, Peer: wide})
	return &link{t: t, from: s, to: s}
}

// send exchanges all the frames that it can of one message, and returns how many bytes of it went.
func (l *link) send(total uint32) (sent int) {
	f := make([]byte, wire.HeaderSize+wideFrame)
	for l.exchangeControl(); l.from.MaySend(total, l.offset); l.exchangeControl() {
		size := min(wideFrame, total-l.offset)
		l.from.StampMessage(f, total, l.offset)
		sent += int(size)
		l.offset += size
		if receive(l.t, &l.to, f[:wire.HeaderSize+size]) == managed.Last {
			l.offset = 0
			l.to.Consumed(1)
			break
		}
	}
	return sent
}

func (l *link) exchangeControl() {
	for _, way := range [][2]*managed.Session{{&l.to, &l.from}, {&l.from, &l.to}} {
		if way[0].ControlDue() {
			receive(l.t, way[1], frame(nextControl(l.t, way[0]), 0))
		}
	}
}

func TestALargeMessageGoesAsFarAsItIsAllowed(t *testing.T) {
	l := newLink(t, wire.KnownFeatures)
	require.Equal(t, 64*kib, l.send(64*kib), "it is not large")
	require.Equal(t, 16*kib, l.send(200*kib))
	require.Zero(t, l.to.Expected(wideFrame))

	l.to.Allow(40 * kib)
	require.Equal(t, 40*kib, l.to.Expected(wideFrame))
	require.Equal(t, 40*kib, l.send(200*kib))

	l.to.Allow(l.to.Missing() + 300*kib)
	require.Equal(t, 144*kib, l.send(200*kib))
	require.Equal(t, 100*kib, l.send(100*kib), "it was allowed in advance")
	l.to.TakeBackRoom()
	require.Equal(t, 16*kib, l.send(100*kib))
}

func TestAMessageThatIsCutShortObeysTheMark(t *testing.T) {
	const first = 16 * kib
	for _, total := range []uint32{100 * kib, 300 * kib} {
		l := newLink(t, wire.KnownFeatures)
		roomy := managed.Limits{Window: 4, FrameSize: 256 * kib, MaxMessage: 1 << 30}
		l.from = managed.NewSession(roomy, managed.Agreement{Features: wire.KnownFeatures, Peer: roomy})
		l.to = l.from
		f := make([]byte, wire.HeaderSize+first)
		l.from.StampShortStart(f, total)
		require.Equal(t, managed.First, receive(t, &l.to, f))
		l.exchangeControl()
		require.False(t, l.from.MaySend(total, first))
		l.to.Allow(l.to.Missing())
		l.exchangeControl()
		require.True(t, l.from.MaySend(total, total-1))
	}
}

func TestMarksWrapAround(t *testing.T) {
	l := newLink(t, wire.KnownFeatures)
	huge := managed.Limits{Window: 4, FrameSize: 1 << 26, MaxMessage: 1 << 30}
	l.from = managed.NewSession(huge, managed.Agreement{Features: wire.KnownFeatures, Peer: huge})
	l.to = l.from
	const total, first = 1<<26 + 1, 16 * kib
	// The payload is never touched, and so costs nothing.
	f := make([]byte, wire.HeaderSize+total-first)
	for range 80 {
		l.from.StampMessage(f, total, 0)
		receive(t, &l.to, f[:wire.HeaderSize+first])
		l.exchangeControl()
		require.False(t, l.from.MaySend(total, first))
		l.to.Allow(l.to.Missing())
		l.exchangeControl()
		require.True(t, l.from.MaySend(total, total-1))
		l.from.StampMessage(f, total, first)
		receive(t, &l.to, f)
		l.to.Consumed(1)
	}
}

func TestAPeerThatKnowsNoMarksIsHeldByCreditsAlone(t *testing.T) {
	l := newLink(t, wire.LongTransfers)
	require.Equal(t, 64*wideFrame, l.send(1000*kib))
	require.Zero(t, l.to.Expected(wideFrame))
	l.to.Allow(kib)
	assert.Equal(t, wire.Header{Kind: wire.Control, Credits: 64}, nextControl(t, &l.to))
}

func TestAPingLearnsThatAMessageIsInLine(t *testing.T) {
	s := newSession()
	s.SetWaiting(true)
	for range 2 {
		receive(t, s, control(wire.Ping))
		assert.Equal(t, uint32(wire.Moving), nextControl(t, s).Value)
	}
}
