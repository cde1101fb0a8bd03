//go:build linux

package reassembly

import (
	"bytes"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func newLedger(limit int64) *Ledger { return &Ledger{Budget: Budget{Limit: limit}} }

// noise returns bytes that depend on where they are in a message.
func noise(size int) []byte {
	period := make([]byte, 251)
	for i := range period {
		period[i] = byte(i)
	}
	return bytes.Repeat(period, size/len(period)+1)[:size]
}

func add(t *testing.T, l *Ledger, m *Message, data []byte) {
	t.Helper()
	for len(data) > 0 {
		frame := min(len(data), 30*kib)
		require.NoError(t, l.Add(m, data[:frame]))
		data = data[frame:]
	}
}

func requireEndsAs(t *testing.T, l *Ledger, m *Message, want []byte) {
	t.Helper()
	buf, size := l.End(m)
	require.True(t, bytes.Equal(want, buf.Payload(size)))
	buf.Put()
	l.Handled(&m.Account, 0)
	l.Settle()
	assert.Zero(t, l.Used())
}

func TestAMessageIsAssembledInOnePieceWithOrWithoutATurn(t *testing.T) {
	l, m := newLedger(8*mib), new(Message)
	for _, size := range []int{100, 64 * kib, 64*kib + 1, 3 * mib} {
		data := noise(size)
		l.Begin(m, size)
		add(t, l, m, data)
		requireEndsAs(t, l, m, data)
		if size > smallMessage {
			l.Begin(m, size)
			add(t, l, m, data[:100])
			l.StartIfRoomToSpare(&m.Account)
			add(t, l, m, data[100:])
			requireEndsAs(t, l, m, data)
		}
	}
}

func TestWithoutATurnMemoryFollowsTheBytesThatCame(t *testing.T) {
	l, m := newLedger(mib), new(Message)
	l.Begin(m, 1<<30)
	for arrived := 1000; arrived < mib; arrived += 1000 {
		add(t, l, m, make([]byte, 1000))
		l.Settle()
		require.Less(t, l.Used(), int64(2*arrived))
		require.EqualValues(t, l.Used(), cap(m.bytes))
	}
	l.Discard(m)
	l.Notify()
	assert.Zero(t, l.Used())
}

func TestAParkedMessageKeepsItsBytesAndGivesBackItsAddressSpace(t *testing.T) {
	data := noise(3 * longestCopy)
	for _, arrived := range []int{100 * kib, longestCopy + 1} {
		l, m := newLedger(256*mib), new(Message)
		l.Begin(m, len(data))
		l.Ask(&m.Account, nil)
		add(t, l, m, data[:arrived])
		require.NoError(t, l.Park(m, kib))
		assert.Less(t, len(m.mapping.mem), arrived*4/3)
		l.Ask(&m.Account, nil)
		add(t, l, m, data[arrived:])
		requireEndsAs(t, l, m, data)
	}
}

func TestAMessageInItsReceiversMemoryCostsTheLoopNothing(t *testing.T) {
	l, m, data, own := newLedger(mib), new(Message), noise(2*mib), make([]byte, 2*mib)
	l.Begin(m, len(data))
	l.Ask(&m.Account, nil)
	add(t, l, m, data[:mib])
	l.Move(m, own)
	add(t, l, m, data[mib:])
	l.Settle()
	assert.Zero(t, l.Used())
	buf, size := l.End(m)
	assert.Nil(t, buf)
	assert.True(t, bytes.Equal(data, own[:size]))
}

func TestSparesAreReusedAndMakeWayAndExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newLedger(16 * mib)
		begin := func(size int) *Message {
			m := new(Message)
			l.Begin(m, size)
			l.Ask(&m.Account, nil)
			add(t, l, m, []byte{1})
			return m
		}
		spares := func() int {
			l.spares.mu.Lock()
			defer l.spares.mu.Unlock()
			return len(l.spares.free)
		}
		var all []*Message
		for range 16 {
			all = append(all, begin(mib))
		}
		for _, m := range all {
			l.Discard(m)
		}
		require.Equal(t, 7, spares(), "they stay below half of the limit")
		l.Discard(begin(mib - kib))
		require.Equal(t, 7, spares(), "a similar size shares them")

		large := begin(13 * mib)
		require.Equal(t, 2, spares(), "they and the messages stay below the limit")
		time.Sleep(2*trimEvery + time.Second)
		require.Zero(t, spares())
		l.Discard(large)
		time.Sleep(2*trimEvery + time.Second)
	})
}
