package managed_test

import (
	"flag"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/managed"
)

// TestMain fixes the seed, unless the command line gives another.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

// end is a session with the least that must surround it: a send queue, a wire, and a handler's inbox.
type end struct {
	managed.Session
	limits managed.Limits
	peer   *end

	queued, sent []int
	packs        bool
	offset       int
	closing      bool
	// inbound is the frames on their way here.
	inbound    [][]byte
	assembled  int
	received   []int
	unconsumed int
}

// send posts one frame, if it has one and may.
func (e *end) send() bool {
	if e.closing && len(e.queued) == 0 {
		e.End(true)
	}
	f := make([]byte, wire.HeaderSize)
	count := e.packable()
	switch {
	case count > 1 && e.Credits() > 0 && !e.Signalling():
		messages := packed(e.queued[:count]...)
		e.StampPack(f, messages, count)
		f = frameOf(f, messages)
		e.queued, e.sent = e.queued[count:], append(e.sent, e.queued[:count]...)
	case len(e.queued) > 0 && e.MaySend(uint32(e.queued[0]), uint32(e.offset)) && !e.Signalling():
		total := e.queued[0]
		size := min(total-e.offset, e.FrameSize())
		e.StampMessage(f, uint32(total), uint32(e.offset))
		f = append(f, make([]byte, size)...)
		e.offset += size
		if e.offset == total {
			e.queued, e.sent, e.offset = e.queued[1:], append(e.sent, total), 0
		}
	case e.ControlDue():
		e.StampControl(f)
	default:
		return false
	}
	e.peer.inbound = append(e.peer.inbound, f)
	return true
}

// packable returns how many of the messages that wait fit in one frame.
func (e *end) packable() (count int) {
	if !e.packs {
		return 0
	}
	room := e.FrameSize() + wire.LengthSize
	for ; count < min(len(e.queued), wire.MaxPacked); count++ {
		if room -= wire.LengthSize + e.queued[count]; room < 0 {
			break
		}
	}
	return count
}

// receive takes one frame, if one has come.
func (e *end) receive(t *rapid.T) bool {
	if len(e.inbound) == 0 {
		return false
	}
	require.LessOrEqual(t, len(e.inbound)+e.unconsumed, e.limits.Window+wire.ControlWindow, "a frame found no receive")
	f := e.inbound[0]
	e.inbound = e.inbound[1:]
	meaning, err := e.Receive(f)
	require.NoError(t, err)
	e.assembled += len(f) - wire.HeaderSize
	switch meaning {
	case managed.Whole, managed.Last:
		e.received, e.assembled = append(e.received, e.assembled), 0
		e.unconsumed++
	case managed.Several:
		e.received, e.assembled = append(e.received, sizesIn(f, meaning)...), 0
		e.unconsumed++
	case managed.Leave:
		e.closing = true
	default:
	}
	return true
}

func (e *end) consume() bool {
	n := e.unconsumed
	e.Consumed(n)
	e.unconsumed = 0
	return n > 0
}

// settle lets both ends work until neither has anything to do, which must happen.
func settle(t *rapid.T, ends [2]*end) {
	for round, busy := 0, true; busy; round++ {
		require.Less(t, round, 100_000, "the exchange does not end")
		busy = false
		for _, e := range ends {
			received := e.receive(t)
			e.Allow(e.Missing())
			consumed, sent := e.consume(), e.send()
			busy = busy || received || consumed || sent
		}
	}
	for _, e := range ends {
		require.Empty(t, e.queued, "the credits ran out for good")
		require.Equal(t, e.sent, e.peer.received)
	}
}

func TestTwoSessionsDeliverEverythingAndClose(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// In the larger unit, messages are large enough to wait for room.
		ends, unit := [2]*end{{}, {}}, rapid.SampledFrom([]int{1, 200}).Draw(t, "unit")
		for i, e := range ends {
			e.peer, e.packs = ends[1-i], rapid.Bool().Draw(t, "packs")
			e.limits = managed.Limits{Window: rapid.IntRange(1, 9).Draw(t, "window"), FrameSize: unit * rapid.IntRange(64, 200).Draw(t, "frame"), MaxMessage: unit * 1000}
		}
		for _, e := range ends {
			agreement, err := managed.Agree(e.peer.limits.Offer(nil))
			require.NoError(t, err)
			e.Session = managed.NewSession(e.limits, agreement)
		}
		for range 300 {
			e := ends[rapid.IntRange(0, 1).Draw(t, "end")]
			step := rapid.IntRange(0, 99).Draw(t, "step")
			switch {
			case step < 30:
				e.send()
			case step < 60:
				e.receive(t)
			case step < 64 && !e.closing:
				e.queued = append(e.queued, rapid.SliceOfN(rapid.IntRange(0, 40), 2, 9).Draw(t, "burst")...)
			case step < 70 && !e.closing:
				e.queued = append(e.queued, unit*rapid.IntRange(0, 1000).Draw(t, "size"))
			case step < 80:
				e.consume()
			case step < 88:
				e.Allow(rapid.IntRange(0, 2000*unit).Draw(t, "room"))
			case step < 90:
				e.TakeBackRoom()
			case step < 97:
				e.Ping()
			case step == 97:
				e.closing = true
			default:
				settle(t, ends)
			}
		}
		ends[0].closing = true
		settle(t, ends)
		for _, e := range ends {
			require.True(t, e.Complete())
		}
	})
}
