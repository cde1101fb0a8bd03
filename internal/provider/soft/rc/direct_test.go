//go:build linux

package rc_test

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// fed is a QP whose peer's bytes arrive in parts that the test chooses.
type fed struct {
	*softtest.End
	q      *rc.QP
	peerFD int
}

func newFed(t *testing.T) *fed {
	e := softtest.NewEnd(t, softtest.NewDevice(t))
	e.ID, e.QP = softtest.Own(e.Events.NewID(provider.SpaceTCP))(t), softtest.Own(e.PD.NewQP(e.Config(provider.RC)))(t)
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	t.Cleanup(func() { sock.Close(fds[1]) })
	return &fed{End: e, q: connectSocket(e, fds[0]), peerFD: fds[1]}
}

// connectSocket starts a stream on e's QP with no handshake, as if the peer were soft too.
func connectSocket(e *softtest.End, fd int) *rc.QP {
	q := e.QP.(*rc.QP)
	terms := rc.Terms{SoftPeer: true, Blocks: true, IRD: 2, ORD: 2, RNRRetries: rc.UnlimitedRetries}
	established := false
	require.NoError(e.T, q.Connect(rc.Connection{Owner: e.ID.(rc.Owner), FD: fd, Terms: terms}, func() { established = true }))
	require.True(e.T, established)
	return q
}

func (f *fed) feed(data []byte) {
	for len(data) > 0 {
		n, errno := sock.Send(f.peerFD, data, 0)
		if errno != 0 && !sock.Transient(errno) {
			return // The QP has hung up.
		}
		data = data[n:]
		f.q.RecvEngine().ServeReady()
	}
}

// framesOf cuts payload into frames, most of them large.
func framesOf(random *rand.Rand, h iwarp.Header, payload []byte) (frames []byte) {
	for len(payload) > 0 {
		size := min(len(payload), []int{rc.MaxPayload, rc.LargePayload + random.IntN(rc.MaxPayload-rc.LargePayload), 1 + random.IntN(200)}[random.IntN(3)])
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
		clear(f.Mem[:len(want)])
		f.Receive(sent, size+100)
		// A frame that spans two buffers cannot be read directly.
		split := 1 + random.IntN(size-1)
		f.Post(provider.SendWR{Opcode: provider.OpRead}, f.SGE(read, split), f.SGE(read+split, size-split))
		stream := slices.Concat(
			framesOf(random, iwarp.Header{Opcode: iwarp.OpWrite, STag: f.MR.RKey(), Offset: f.Addr(written)}, want[written:][:size]),
			framesOf(random, iwarp.Header{Opcode: iwarp.OpReadResponse, STag: rc.SinkSTag}, want[read:][:size]),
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
			stream = stream[whole:]
			if random.IntN(8) == 0 {
				f.feed(stream)
				stream = nil
			}
		}
		assert.Equal(t, provider.CompletedRead, f.Success().Opcode)
		assert.EqualValues(t, size, f.Success().Length)
		require.True(t, bytes.Equal(want, f.Mem[:len(want)]), "seed %d", seed)
		_, _ = sock.Recv(f.peerFD, make([]byte, 1024), 0) // That is the READ's request.
	}
}

func largeWrite(key uint32, addr uint64) []byte {
	return iwarp.AppendFrame(nil, iwarp.Header{Opcode: iwarp.OpWrite, Last: true, STag: key, Offset: addr}, bytes.Repeat([]byte{'x'}, rc.MaxPayload), false)
}

func TestALargePayloadIsNotCopied(t *testing.T) {
	f := newFed(t)
	frame := largeWrite(f.MR.RKey(), f.Addr(0))
	f.feed(frame[:100])
	f.feed(slices.Concat(frame[100:], frame, frame))
	inEngine(t, f.q.RecvEngine(), func(scratch []byte) {
		assert.Equal(t, rc.MaxPayload, bytes.Count(f.Mem[:2*rc.MaxPayload], []byte{'x'}))
		assert.Less(t, bytes.Count(scratch, []byte{'x'}), 4*rc.LookAhead)
	})
}

// inspector is an engine's source that only looks at the scratch buffer.
type inspector struct {
	inspect func(scratch []byte)
	ran     bool
}

func (i *inspector) Ready(_ sys.Readiness, e *engine.Engine) {
	if !i.ran {
		i.ran = true
		i.inspect(e.Scratch())
	}
}

// inEngine runs inspect while e can read no socket.
func inEngine(t *testing.T, e *engine.Engine, inspect func(scratch []byte)) {
	signal := softtest.Own(sys.NewEventFD())(t)
	signal.Raise()
	source := &inspector{inspect: inspect}
	watch := &engine.Watch{FD: int(signal), Source: source, RecvEngine: e, SendEngine: e}
	require.NoError(t, watch.Want(sys.Readable))
	e.ServeReady()
	watch.Stop()
	require.True(t, source.ran)
}

func TestALargeWriteThatOverrunsItsRegionPlacesNothing(t *testing.T) {
	f := newFed(t)
	frame := largeWrite(f.MR.RKey(), f.Addr(len(f.Mem)-rc.MaxPayload+1))
	f.feed(frame[:100])
	f.feed(frame[100:])
	require.ErrorIs(t, f.Event(provider.EventDisconnected).Cause, iwarp.FaultTaggedBounds)
	assert.NotContains(t, string(f.Mem[len(f.Mem)-rc.MaxPayload:]), "x")
}

func TestARegionCanGoAwayUnderADirectRead(t *testing.T) {
	for name, takeAway := range map[string]func(*fed) error{
		"closed":    func(f *fed) error { return f.MR.Close() },
		"protected": func(f *fed) error { return unix.Mprotect(f.Mem, unix.PROT_READ) },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFed(t)
			frame := largeWrite(f.MR.RKey(), f.Addr(0))
			f.feed(frame[:100])
			require.NoError(t, takeAway(f))
			f.feed(frame[100:])
			require.ErrorIs(t, f.Event(provider.EventDisconnected).Cause, iwarp.FaultTaggedSTag)
			assert.NotContains(t, string(f.Mem[100:rc.MaxPayload]), "x")
		})
	}
}
