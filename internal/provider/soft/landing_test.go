//go:build linux

package soft

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

// fed is a QP whose peer's bytes arrive in parts that the test chooses.
type fed struct {
	*end
	q    *qp
	peer int
}

func newFed(t *testing.T) *fed {
	e := newEnd(t, testDevice(t))
	e.id, e.qp = own(e.events.NewID(provider.SpaceTCP))(t), own(e.pd.NewQP(e.config(provider.RC)))(t)
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	t.Cleanup(func() { closeSocket(fds[1]) })
	f := &fed{e, e.qp.(*qp), fds[1]}
	agreed := terms{soft: true, ird: 2, ord: 2, rnrRetries: unlimitedRetries}
	require.NoError(t, f.q.connect(e.id.(*id), fds[0], agreed, provider.Event{Type: provider.EventEstablished}))
	e.event(provider.EventEstablished)
	return f
}

func (f *fed) feed(data []byte) {
	for len(data) > 0 {
		n, errno := rawSend(f.peer, data, 0)
		if errno != 0 && !transient(errno) {
			return // The QP has hung up.
		}
		data = data[n:]
		f.q.recvCQ.engine.turn()
	}
}

// framesOf cuts payload into frames, most of them large.
func framesOf(random *rand.Rand, h iwarp.Header, payload []byte) (frames []byte) {
	for len(payload) > 0 {
		size := min(len(payload), []int{maxPayload, largePayload + random.IntN(maxPayload-largePayload), 1 + random.IntN(200)}[random.IntN(3)])
		h.Last = size == len(payload)
		frames = iwarp.AppendFrame(frames, h, payload[:size], false)
		payload, h.Offset = payload[size:], h.Offset+uint64(size)
	}
	return frames
}

func TestLargeFramesArriveWholeWhereverTheStreamIsCut(t *testing.T) {
	const size, sent, read, written = 200_001, 1, 1 << 18, 1<<19 + 3
	want := make([]byte, 1<<20)
	for i, offset := range []int{sent, read, written} {
		_, _ = rand.NewChaCha8([32]byte{byte(i)}).Read(want[offset:][:size])
	}
	f := newFed(t)
	for seed := range uint32(40) {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		clear(f.mem[:len(want)])
		f.receive(sent, size+100)
		// A frame that spans two buffers cannot land.
		split := 1 + random.IntN(size-1)
		f.post(provider.SendWR{Opcode: provider.OpRead}, f.sge(read, split), f.sge(read+split, size-split))
		stream := slices.Concat(
			framesOf(random, iwarp.Header{Opcode: iwarp.OpWrite, STag: f.mr.RKey(), Offset: f.addr(written)}, want[written:][:size]),
			framesOf(random, iwarp.Header{Opcode: iwarp.OpReadResponse, STag: sinkSTag}, want[read:][:size]),
			framesOf(random, iwarp.Header{Opcode: iwarp.OpSend, MSN: seed + 1}, want[sent:][:size]))
		for len(stream) > 0 {
			// Cuts fall in the header, in the payload and in the trailer.
			whole := len(iwarp.NextFrame(stream))
			near := max(whole-random.IntN(9), 1)
			start := min(random.IntN(24), near)
			middle := start + random.IntN(near-start+1)
			for _, part := range [][]byte{stream[:start], stream[start:middle], stream[middle:near], stream[near:whole]} {
				f.feed(part)
			}
			if stream = stream[whole:]; random.IntN(8) == 0 {
				f.feed(stream)
				stream = nil
			}
		}
		assert.Equal(t, provider.CompletedRead, f.success().Opcode)
		assert.EqualValues(t, size, f.success().Length)
		require.True(t, bytes.Equal(want, f.mem[:len(want)]), "seed %d", seed)
		_, _ = rawRecv(f.peer, make([]byte, 1024), 0) // That is the READ's request.
	}
}

func largeWrite(key uint32, addr uint64) []byte {
	return iwarp.AppendFrame(nil, iwarp.Header{Opcode: iwarp.OpWrite, Last: true, STag: key, Offset: addr}, bytes.Repeat([]byte{'x'}, maxPayload), false)
}

func TestALargePayloadIsNotCopied(t *testing.T) {
	f := newFed(t)
	frame := largeWrite(f.mr.RKey(), f.addr(0))
	f.feed(frame[:100])
	f.feed(slices.Concat(frame[100:], frame, frame))
	engine := f.q.recvCQ.engine
	engine.driving.Lock()
	defer engine.driving.Unlock()
	assert.Equal(t, maxPayload, bytes.Count(f.mem[:2*maxPayload], []byte{'x'}))
	assert.Less(t, bytes.Count(engine.scratch, []byte{'x'}), 4*lookAhead)
}

func TestALargeWriteThatOverrunsItsRegionPlacesNothing(t *testing.T) {
	f := newFed(t)
	frame := largeWrite(f.mr.RKey(), f.addr(len(f.mem)-maxPayload+1))
	f.feed(frame[:100])
	f.feed(frame[100:])
	require.ErrorIs(t, f.event(provider.EventDisconnected).Cause, iwarp.FaultTaggedBounds)
	assert.NotContains(t, string(f.mem[len(f.mem)-maxPayload:]), "x")
}

func TestARegionCanGoAwayUnderALandingFrame(t *testing.T) {
	for name, takeAway := range map[string]func(*fed) error{
		"closed":    func(f *fed) error { return f.mr.Close() },
		"protected": func(f *fed) error { return unix.Mprotect(f.mem, unix.PROT_READ) },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFed(t)
			frame := largeWrite(f.mr.RKey(), f.addr(0))
			f.feed(frame[:100])
			require.NoError(t, takeAway(f))
			f.feed(frame[100:])
			require.ErrorIs(t, f.event(provider.EventDisconnected).Cause, iwarp.FaultTaggedSTag)
			assert.NotContains(t, string(f.mem[100:maxPayload]), "x")
		})
	}
}
