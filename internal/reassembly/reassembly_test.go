//go:build linux

package reassembly_test

import (
	"bytes"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/reassembly"
)

const mib = 1 << 20

func begin(t *testing.T, l *reassembly.Ledger, total, arrived int) *reassembly.Message {
	t.Helper()
	m := new(reassembly.Message)
	require.NoError(t, l.Begin(m, total))
	l.Add(m, bytes.Repeat([]byte{1}, arrived))
	return m
}

type waiter struct{ told int }

func (w *waiter) RoomToAssemble() { w.told++ }

func TestAMessageIsAssembledInOnePiece(t *testing.T) {
	l := &reassembly.Ledger{Limit: 8 * mib}
	for _, size := range []int{100, 64 << 10, 64<<10 + 1, 3 * mib} {
		m := begin(t, l, size, size-3)
		l.Add(m, []byte("end"))
		buf, got := l.End(m)
		require.Equal(t, size, got)
		assert.True(t, bytes.Equal(append(bytes.Repeat([]byte{1}, size-3), "end"...), buf.Payload(size)))
		buf.Put()
		assert.Zero(t, l.Used())
	}
}

func TestMemoryFollowsTheBytesThatCame(t *testing.T) {
	l := &reassembly.Ledger{Limit: mib}
	m := begin(t, l, 1<<30, 100)
	assert.EqualValues(t, 100, l.Used())
	l.Discard(m)
	assert.Zero(t, l.Used())
}

func TestSparesAreChargedLimitedAndGivenBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := &reassembly.Ledger{Limit: 4 * mib}
		for _, m := range []*reassembly.Message{begin(t, l, mib, mib), begin(t, l, mib, mib), begin(t, l, mib, mib)} {
			l.Discard(m)
		}
		var claims []*reassembly.Message
		for range 10 {
			claims = append(claims, begin(t, l, mib, 1))
		}
		assert.EqualValues(t, 2*mib+8, l.Used(), "claims get resident spares up to half the limit, and pay for them")
		for _, m := range claims {
			l.Discard(m)
		}
		time.Sleep(21 * time.Second)
		defer l.Discard(begin(t, l, mib, 1))
		assert.EqualValues(t, 1, l.Used())
	})
}

func TestAboveTheLimitOneMessageAtATimeGrows(t *testing.T) {
	l, w := &reassembly.Ledger{Limit: mib}, new(waiter)
	first, second, third := begin(t, l, 2*mib, mib), begin(t, l, 2*mib, mib), begin(t, l, 2*mib, mib)
	require.True(t, l.Admit(first, w))
	require.False(t, l.Admit(second, w))
	require.False(t, l.Admit(second, w))
	assert.EqualValues(t, 1, l.Waits(), "asking again is the same wait")
	require.True(t, l.Exhausted())
	l.Notify()
	require.Zero(t, w.told)

	l.Discard(first)
	l.Notify()
	require.Equal(t, 1, w.told)
	require.True(t, l.Admit(second, w))
	require.False(t, l.Admit(third, w))
	assert.EqualValues(t, 2, l.Waits())

	own := make([]byte, 2*mib)
	l.Move(third, own)
	assert.True(t, l.Admit(third, w), "a message in its receiver's memory costs the loop nothing")
	l.Add(third, []byte{2})
	assert.Equal(t, []byte{1, 2, 0}, own[mib-1:mib+2])
	assert.EqualValues(t, mib, l.Used())
	l.Discard(second)
}
