package conformance

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestSendWriteAndReadOfEverySize(t *testing.T) {
	client, server := connected(t)
	for i, size := range []int{0, 1, 3, 64, 1023, 1024, 1025, 4096, 65536, 200_001} {
		data := pattern(size, byte(i))
		copy(client.bytes(1, size), data)
		server.postRecv(1, server.span(3, size))
		client.post(verbs.SendWR{ID: 2, SGEs: client.span(1, size)})
		client.succeeds(2, verbs.CompletedSend)
		require.EqualValues(t, size, server.succeeds(1, verbs.CompletedRecv).Length)
		require.Equal(t, data, server.bytes(3, size), "SEND of %d", size)

		clear(server.mr.Bytes())
		client.post(verbs.SendWR{ID: 3, Opcode: verbs.OpWrite, SGEs: client.span(1, size), Remote: server.mr.Remote().Add(100)})
		client.succeeds(3, verbs.CompletedWrite)
		client.sendTo(server, "written")
		require.Equal(t, slices.Concat([]byte{0}, data, []byte{0}), server.bytes(99, size+2), "WRITE of %d", size)

		clear(client.mr.Bytes())
		client.post(verbs.SendWR{ID: 4, Opcode: verbs.OpRead, SGEs: client.span(5, size), Remote: server.mr.Remote().Add(100)})
		client.succeeds(4, verbs.CompletedRead)
		require.Equal(t, slices.Concat([]byte{0}, data, []byte{0}), client.bytes(4, size+2), "READ of %d", size)
	}
	server.hasNoCompletion()
	server.sendTo(client, "and the other way")
}

func TestEmptyRequestsNeedNoSGE(t *testing.T) {
	client, server := connected(t)
	server.postRecv(1, nil)
	client.post(verbs.SendWR{})
	assert.Zero(t, server.succeeds(1, verbs.CompletedRecv).Length)
	posted, err := client.qp.PostSend()
	assert.NoError(t, err)
	assert.Zero(t, posted)
}

func TestGatherAndScatter(t *testing.T) {
	client, server := connected(t)
	copy(client.mr.Bytes(), pattern(9000, 1))
	second := own(server.pd.NewMR(4000, verbs.AccessLocalWrite)).in(t)
	server.postRecv(1, []verbs.SGE{server.mr.SGE(10, 7), server.mr.SGE(50, 0), second.SGE(0, 4000)})
	client.post(verbs.SendWR{SGEs: []verbs.SGE{client.mr.SGE(5000, 2000), client.mr.SGE(0, 3), client.mr.SGE(100, 1500)}})
	want := slices.Concat(client.bytes(5000, 2000), client.bytes(0, 3), client.bytes(100, 1500))
	require.EqualValues(t, len(want), server.succeeds(1, verbs.CompletedRecv).Length)
	assert.Equal(t, want, slices.Concat(server.bytes(10, 7), second.Bytes()[:len(want)-7]))
}

func TestReadScattersAsFarAsTheDeviceSays(t *testing.T) {
	client, server := connected(t)
	copy(server.mr.Bytes(), "abcdef")
	read := verbs.SendWR{Opcode: verbs.OpRead, Remote: server.mr.Remote(), SGEs: []verbs.SGE{client.mr.SGE(9, 2), client.mr.SGE(0, 4)}}
	if client.device.Info().MaxReadSGE < 2 {
		requireLimit(t, errOf(client.qp.PostSend(read)), "SGEs", 1)
		return
	}
	client.post(read)
	client.succeeds(0, verbs.CompletedRead)
	assert.Equal(t, "abcdef", string(client.bytes(9, 2))+string(client.bytes(0, 4)))
}

func TestInlineIsCopiedDuringThePost(t *testing.T) {
	client, server := connected(t)
	size := client.qp.Limits().Inline
	data := pattern(size, 9)
	server.postRecv(1, server.span(0, size))
	client.post(
		verbs.SendWR{Opcode: verbs.OpWrite, Inline: data, Remote: server.mr.Remote().Add(4096)},
		verbs.SendWR{Inline: data},
	)
	clear(data)
	server.succeeds(1, verbs.CompletedRecv)
	assert.Equal(t, pattern(size, 9), server.bytes(0, size))
	assert.Equal(t, pattern(size, 9), server.bytes(4096, size))
	requireLimit(t, errOf(client.qp.PostSend(verbs.SendWR{Inline: make([]byte, size+1)})), "Inline", size)
}

func TestListsKeepTheirOrderAndOnlySignalledSendsComplete(t *testing.T) {
	client, server := newEnd(t), newEnd(t)
	client.config.SignalAll = false
	connect(client, server)
	for round := range 10 {
		var sends [8]verbs.SendWR
		var recvs [8]verbs.RecvWR
		for i := range sends {
			sends[i] = verbs.SendWR{ID: uint64(i), Inline: fmt.Appendf(nil, "%d.%d", round, i)}
			recvs[i] = verbs.RecvWR{ID: uint64(i), SGEs: server.span(i*8, 8)}
		}
		sends[7].Flags = verbs.SendSignaled | verbs.SendSolicited
		require.NoError(t, errOf(server.qp.PostRecv(recvs[:]...)))
		client.post(sends[:]...)
		for i := range recvs {
			server.succeeds(uint64(i), verbs.CompletedRecv)
			require.Equal(t, sends[i].Inline, server.bytes(i*8, 3))
		}
		client.succeeds(7, verbs.CompletedSend)
	}
	client.hasNoCompletion()
}

func TestReadsBeyondTheDepthQueueAndAFenceWaitsForThem(t *testing.T) {
	client, server := newEnd(t), newEnd(t)
	client.param.InitiatorDepth = 2
	connect(client, server)
	const reads, size = 10, 5000
	copy(server.mr.Bytes(), pattern(reads*size, 3))
	server.postRecv(1, server.span(100_000, reads*size))
	var list []verbs.SendWR
	for i := range reads {
		list = append(list, verbs.SendWR{
			ID: uint64(i), Opcode: verbs.OpRead, SGEs: client.span(i*size, size), Remote: server.mr.Remote().Add(i * size),
		})
	}
	client.post(append(list, verbs.SendWR{ID: reads, Flags: verbs.SendFence, SGEs: client.span(0, reads*size)})...)
	for i := range reads {
		client.succeeds(uint64(i), verbs.CompletedRead)
	}
	server.succeeds(1, verbs.CompletedRecv)
	assert.Equal(t, pattern(reads*size, 3), server.bytes(100_000, reads*size))
}

func TestSendImmediate(t *testing.T) {
	testenv.Require(t, verbs.CapSendImmediate)
	client, server := connected(t)
	server.postRecv(1, server.span(0, 8))
	server.postRecv(2, server.span(8, 8))
	client.post(verbs.SendWR{Opcode: verbs.OpSendImmediate, Immediate: 0x01020304, Inline: []byte("imm")}, verbs.SendWR{})
	c := server.succeeds(1, verbs.CompletedRecv)
	assert.True(t, c.Flags.Has(verbs.WithImmediate))
	assert.EqualValues(t, 0x01020304, c.Immediate)
	assert.Equal(t, "imm", string(server.bytes(0, int(c.Length))))
	assert.False(t, server.succeeds(2, verbs.CompletedRecv).Flags.Has(verbs.WithImmediate))
}

func TestWriteImmediateTakesAReceiveButNotItsMemory(t *testing.T) {
	testenv.Require(t, verbs.CapWriteImmediate)
	client, server := connected(t)
	copy(client.mr.Bytes(), pattern(3000, 1))
	server.postRecv(1, server.span(0, 8))
	client.post(verbs.SendWR{
		ID: 2, Opcode: verbs.OpWriteImmediate, Immediate: 0xA1B2C3D4, SGEs: client.span(0, 3000), Remote: server.mr.Remote().Add(8),
	})
	client.succeeds(2, verbs.CompletedWrite)
	c := server.succeeds(1, verbs.CompletedWriteImmediate)
	assert.True(t, c.Flags.Has(verbs.WithImmediate))
	assert.Equal(t, uint32(0xA1B2C3D4), c.Immediate)
	assert.EqualValues(t, 3000, c.Length)
	assert.Equal(t, slices.Concat(make([]byte, 8), pattern(3000, 1)), server.bytes(0, 3008))
}

func TestAtomics(t *testing.T) {
	testenv.Require(t, verbs.CapAtomics)
	client, server := connected(t)
	binary.NativeEndian.PutUint64(server.bytes(16, 8), 1<<40)
	old := func(wr verbs.SendWR, completed verbs.CompletionOpcode) uint64 {
		wr.SGEs, wr.Remote = client.span(8, 8), server.mr.Remote().Add(16)
		client.post(wr)
		client.succeeds(0, completed)
		return binary.NativeEndian.Uint64(client.bytes(8, 8))
	}
	assert.Equal(t, uint64(1<<40), old(verbs.SendWR{Opcode: verbs.OpFetchAdd, Add: 5}, verbs.CompletedFetchAdd))
	assert.Equal(t, uint64(1<<40+5), old(verbs.SendWR{Opcode: verbs.OpCompareSwap, Compare: 1, Swap: 2}, verbs.CompletedCompareSwap))
	assert.Equal(t, uint64(1<<40+5), old(verbs.SendWR{Opcode: verbs.OpCompareSwap, Compare: 1<<40 + 5, Swap: 7}, verbs.CompletedCompareSwap))
	assert.Equal(t, uint64(7), binary.NativeEndian.Uint64(server.bytes(16, 8)))

	add := verbs.SendWR{Opcode: verbs.OpFetchAdd, SGEs: client.span(0, 8), Remote: server.mr.Remote().Add(4)}
	assert.ErrorContains(t, errOf(client.qp.PostSend(add)), "multiple of 8")
	add.SGEs, add.Remote = client.span(0, 4), server.mr.Remote()
	assert.ErrorContains(t, errOf(client.qp.PostSend(add)), "one SGE of 8 bytes")
}

func TestAnOperationIsRefusedExactlyWhereTheDeviceLacksIt(t *testing.T) {
	client, server := connected(t)
	for op, needs := range map[verbs.Opcode]verbs.Capabilities{
		verbs.OpSendImmediate: verbs.CapSendImmediate, verbs.OpWriteImmediate: verbs.CapWriteImmediate,
		verbs.OpFetchAdd: verbs.CapAtomics, verbs.OpCompareSwap: verbs.CapAtomics,
	} {
		server.postRecv(1, server.span(0, 8))
		_, err := client.qp.PostSend(verbs.SendWR{Opcode: op, SGEs: client.span(0, 8), Remote: server.mr.Remote()})
		if client.device.Info().Capabilities.Has(needs) {
			require.NoError(t, err)
			require.NoError(t, client.completion().Err())
		} else {
			require.ErrorIs(t, err, errors.ErrUnsupported)
			require.ErrorContains(t, err, op.String())
		}
	}
}

func TestAMessageWaitsForAReceive(t *testing.T) {
	testenv.Require(t, verbs.CapWaitsForReceive)
	client, server := connected(t)
	client.post(verbs.SendWR{ID: 1, Inline: []byte("early")})
	// Traffic the other way gives the message time to arrive and find nothing.
	client.postRecv(2, nil)
	server.post(verbs.SendWR{ID: 3})
	server.succeeds(3, verbs.CompletedSend)
	server.postRecv(4, server.span(0, 5))
	server.succeeds(4, verbs.CompletedRecv)
	assert.Equal(t, "early", string(server.bytes(0, 5)))
	assert.NoError(t, errors.Join(client.completion().Err(), client.completion().Err()))
}

func TestAcceptorSendsFirst(t *testing.T) {
	testenv.Require(t, verbs.CapAcceptorSendsFirst)
	client, server := connected(t)
	server.sendTo(client, "welcome")
}

// roundTrip passes a message without allocating, which testify and contexts would.
func roundTrip(client, server *end) error {
	_, recvErr := server.qp.PostRecv(verbs.RecvWR{SGEs: []verbs.SGE{server.mr.SGE(0, 64)}})
	_, sendErr := client.qp.PostSend(verbs.SendWR{SGEs: []verbs.SGE{client.mr.SGE(0, 64)}})
	return errors.Join(recvErr, sendErr, client.spin(), server.spin())
}

func TestPostingAndPollingAllocateNothing(t *testing.T) {
	client, server := connected(t)
	var err error
	allocs := testing.AllocsPerRun(testenv.Scale(200, 50), func() { err = errors.Join(err, roundTrip(client, server)) })
	require.NoError(t, err)
	assert.Zero(t, allocs)
}

func BenchmarkPostAndPoll(b *testing.B) {
	client, server := connected(b)
	b.ReportAllocs()
	for b.Loop() {
		if err := roundTrip(client, server); err != nil {
			b.Fatal(err)
		}
	}
}
