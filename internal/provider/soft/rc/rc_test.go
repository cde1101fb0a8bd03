//go:build linux

package rc_test

import (
	"bytes"
	"encoding/binary"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

func TestEveryOperationAcrossFrameBoundaries(t *testing.T) {
	for _, crc := range []string{"0", "1"} {
		t.Run("crc="+crc, func(t *testing.T) {
			t.Setenv(softtest.CRCVariable, crc)
			a, b := softtest.Pair(t)
			const back = 8 << 20
			softtest.FillPattern(a.Mem[:6<<20])
			for _, size := range []int{0, 1, memory.CopyLimit + 1, rc.MaxPayload, rc.MaxPayload + 1, 5<<20 + 3} {
				source := []provider.SGE{a.SGE(0, size/3), a.SGE(0, 0), a.SGE(size/3, size-size/3)}
				remote := provider.SendWR{RemoteAddr: b.Addr(0), RemoteKey: b.MR.RKey(), Immediate: 0x01020304}
				for op, want := range map[provider.Opcode]provider.Completion{
					provider.OpSend:           {Opcode: provider.CompletedRecv},
					provider.OpSendImmediate:  {Opcode: provider.CompletedRecv, Flags: provider.WithImmediate, Immediate: 0x01020304},
					provider.OpWriteImmediate: {Opcode: provider.CompletedWriteImmediate, Flags: provider.WithImmediate, Immediate: 0x01020304},
				} {
					clear(b.Mem[:size])
					b.Receive(0, size)
					remote.Opcode, want.Length, want.QPNumber = op, uint32(size), b.QP.Number()
					a.Post(remote, source...)
					a.Success()
					require.Equal(t, want, b.Success())
					require.True(t, bytes.Equal(a.Mem[:size], b.Mem[:size]), "opcode %d, size %d", op, size)
				}
				remote.Opcode = provider.OpRead
				a.Post(remote, a.SGE(back, size/2), a.SGE(back+size/2, size-size/2))
				require.EqualValues(t, size, a.Success().Length)
				require.True(t, bytes.Equal(a.Mem[:size], a.Mem[back:][:size]))
			}

			binary.NativeEndian.PutUint64(b.Mem, 40)
			for i, wr := range []provider.SendWR{
				{Opcode: provider.OpFetchAdd, CompareAdd: 2},
				{Opcode: provider.OpCompareSwap, CompareAdd: 41, Swap: 1},
				{Opcode: provider.OpCompareSwap, CompareAdd: 42, Swap: 7},
				{Opcode: provider.OpRead}, {Opcode: provider.OpFetchAdd}, {Opcode: provider.OpFetchAdd},
			} {
				wr.RemoteAddr, wr.RemoteKey = b.Addr(0), b.MR.RKey()
				a.Post(wr, a.SGE(8*i, 8))
			}
			for i, want := range []uint64{40, 42, 42, 7, 7, 7} {
				a.Success()
				assert.Equal(t, want, binary.NativeEndian.Uint64(a.Mem[8*i:]))
			}
		})
	}
}

func TestHeldMessagesLetResponsesPassAndOutliveThePeer(t *testing.T) {
	for _, shared := range []bool{false, true} {
		d := softtest.NewDevice(t)
		a, b := softtest.NewEnd(t, d), softtest.NewEnd(t, d)
		if shared {
			b.SRQ = softtest.Own(b.PD.NewSRQ(4, 1))(t)
		}
		softtest.Connect(a, b)
		softtest.FillPattern(a.Mem[:100])
		for i := range 10 {
			a.Send(i, 1)
			a.Success()
		}
		b.Post(provider.SendWR{Opcode: provider.OpRead, RemoteAddr: a.Addr(0), RemoteKey: a.MR.RKey()}, b.SGE(100, 10))
		require.Equal(t, provider.CompletedRead, b.Success().Opcode)
		require.NoError(t, a.ID.Disconnect())
		a.Event(provider.EventDisconnected)
		for i := range 10 {
			b.Send(0, 1)
			b.Success()
			b.NoEvent()
			b.Receive(i, 1)
			b.Success()
		}
		assert.NoError(t, b.Event(provider.EventDisconnected).Cause)
		assert.Equal(t, a.Mem[:10], b.Mem[:10])
	}
}

func TestUnsignalledSendsKeepTheirSlots(t *testing.T) {
	a, _ := softtest.Pair(t)
	write := provider.SendWR{Opcode: provider.OpWrite}
	for range softtest.Depth - 1 {
		require.NoError(t, a.TryPost(write))
	}
	a.Post(write)
	require.ErrorIs(t, a.TryPost(write), syscall.ENOMEM)
	a.Success()
	for range softtest.Depth {
		require.NoError(t, a.TryPost(write))
	}
}
