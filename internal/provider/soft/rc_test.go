//go:build linux

package soft

import (
	"bytes"
	"encoding/binary"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

func TestEveryOperationAcrossFrameBoundaries(t *testing.T) {
	for _, crc := range []string{"0", "1"} {
		t.Run("crc="+crc, func(t *testing.T) {
			t.Setenv(crcVariable, crc)
			a, b := pair(t)
			const back = 8 << 20
			fillPattern(a.mem[:6<<20])
			for _, size := range []int{0, 1, copyLimit + 1, maxPayload, maxPayload + 1, 5<<20 + 3} {
				source := []provider.SGE{a.sge(0, size/3), a.sge(0, 0), a.sge(size/3, size-size/3)}
				remote := provider.SendWR{RemoteAddr: b.addr(0), RemoteKey: b.mr.RKey(), Immediate: 0x01020304}
				for op, want := range map[provider.Opcode]provider.Completion{
					provider.OpSend:           {Opcode: provider.CompletedRecv},
					provider.OpSendImmediate:  {Opcode: provider.CompletedRecv, Flags: provider.WithImmediate, Immediate: 0x01020304},
					provider.OpWriteImmediate: {Opcode: provider.CompletedWriteImmediate, Flags: provider.WithImmediate, Immediate: 0x01020304},
				} {
					clear(b.mem[:size])
					b.receive(0, size)
					remote.Opcode, want.Length, want.QPNumber = op, uint32(size), b.qp.Number()
					a.post(remote, source...)
					a.success()
					require.Equal(t, want, b.success())
					require.True(t, bytes.Equal(a.mem[:size], b.mem[:size]), "opcode %d, size %d", op, size)
				}
				remote.Opcode = provider.OpRead
				a.post(remote, a.sge(back, size/2), a.sge(back+size/2, size-size/2))
				require.EqualValues(t, size, a.success().Length)
				require.True(t, bytes.Equal(a.mem[:size], a.mem[back:][:size]))
			}

			binary.NativeEndian.PutUint64(b.mem, 40)
			for i, wr := range []provider.SendWR{
				{Opcode: provider.OpFetchAdd, CompareAdd: 2},
				{Opcode: provider.OpCompareSwap, CompareAdd: 41, Swap: 1},
				{Opcode: provider.OpCompareSwap, CompareAdd: 42, Swap: 7},
				{Opcode: provider.OpRead}, {Opcode: provider.OpFetchAdd}, {Opcode: provider.OpFetchAdd},
			} {
				wr.RemoteAddr, wr.RemoteKey = b.addr(0), b.mr.RKey()
				a.post(wr, a.sge(8*i, 8))
			}
			for i, want := range []uint64{40, 42, 42, 7, 7, 7} {
				a.success()
				assert.Equal(t, want, binary.NativeEndian.Uint64(a.mem[8*i:]))
			}
		})
	}
}

func TestHeldMessagesLetResponsesPassAndOutliveThePeer(t *testing.T) {
	for _, shared := range []bool{false, true} {
		d := testDevice(t)
		a, b := newEnd(t, d), newEnd(t, d)
		if shared {
			b.srq = own(b.pd.NewSRQ(4, 1))(t)
		}
		connect(a, b)
		fillPattern(a.mem[:100])
		for i := range 10 {
			a.send(i, 1)
			a.success()
		}
		b.post(provider.SendWR{Opcode: provider.OpRead, RemoteAddr: a.addr(0), RemoteKey: a.mr.RKey()}, b.sge(100, 10))
		require.Equal(t, provider.CompletedRead, b.success().Opcode)
		require.NoError(t, a.id.Disconnect())
		a.event(provider.EventDisconnected)
		for i := range 10 {
			b.send(0, 1)
			b.success()
			b.noEvent()
			b.receive(i, 1)
			b.success()
		}
		assert.NoError(t, b.event(provider.EventDisconnected).Cause)
		assert.Equal(t, a.mem[:10], b.mem[:10])
	}
}

func TestUnsignalledSendsKeepTheirSlots(t *testing.T) {
	a, _ := pair(t)
	write := provider.SendWR{Opcode: provider.OpWrite}
	for range depth - 1 {
		require.NoError(t, a.tryPost(write))
	}
	a.post(write)
	require.ErrorIs(t, a.tryPost(write), syscall.ENOMEM)
	a.success()
	for range depth {
		require.NoError(t, a.tryPost(write))
	}
}
