package conformance

import (
	"net"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestAnInvalidRequestPostsNothing(t *testing.T) {
	client, server := connected(t)
	closed := own(client.pd.NewMR(64, allRights)).in(t)
	require.NoError(t, closed.Close())
	tooMany := make([]verbs.SGE, client.qp.Limits().SendSGE+client.qp.Limits().RecvSGE)
	for words, sges := range map[string][]verbs.SGE{
		"no MR":                   {{Length: 1}},
		"another PD":              server.span(0, 1),
		"MR is closed":            {closed.SGE(0, 1)},
		"2 bytes at offset 26214": client.span(memorySize-1, 2),
		"at offset -1":            client.span(-1, 1),
		"-1 bytes":                client.span(1, -1),
		"takes at most":           tooMany,
	} {
		posted, err := client.qp.PostSend(verbs.SendWR{}, verbs.SendWR{SGEs: sges})
		assert.Zero(t, posted)
		assert.ErrorContains(t, err, "request 1")
		assert.ErrorContains(t, err, words)
		posted, err = client.qp.PostRecv(verbs.RecvWR{}, verbs.RecvWR{SGEs: sges})
		assert.Zero(t, posted)
		assert.ErrorContains(t, err, words)
	}
	assert.ErrorIs(t, errOf(client.qp.PostSend(verbs.SendWR{SGEs: []verbs.SGE{closed.SGE(0, 1)}})), net.ErrClosed)
	for _, wr := range []verbs.SendWR{
		{Opcode: 99}, {Flags: 0x80}, {Inline: []byte{1}, SGEs: client.span(0, 1)}, {Opcode: verbs.OpRead, Inline: []byte{1}},
	} {
		assert.ErrorIs(t, errOf(client.qp.PostSend(wr)), syscall.EINVAL)
	}
	client.sendTo(server, "still the first")
	server.sendTo(client, "in both directions")
}

func TestAFullQueueTakesPartOfAList(t *testing.T) {
	client, server := newEnd(t), newEnd(t)
	client.config.Limits.RecvDepth, client.config.Limits.SendDepth = 4, 4
	connect(client, server)
	limits := client.qp.Limits()

	posted, err := client.qp.PostRecv(make([]verbs.RecvWR, limits.RecvDepth+3)...)
	assert.Equal(t, limits.RecvDepth, posted)
	assert.ErrorIs(t, err, verbs.ErrQueueFull)
	assert.NotErrorIs(t, err, syscall.ENOMEM)

	skipOnDriver(t, "siw", "empties the send queue during the post")
	writes := make([]verbs.SendWR, limits.SendDepth+3)
	for i := range writes {
		writes[i] = verbs.SendWR{ID: uint64(i), Opcode: verbs.OpWrite, SGEs: client.span(0, 8), Remote: server.mr.Remote()}
	}
	posted, err = client.qp.PostSend(writes...)
	assert.Equal(t, limits.SendDepth, posted)
	assert.ErrorIs(t, err, verbs.ErrQueueFull)
	for i := range posted {
		client.succeeds(uint64(i), verbs.CompletedWrite)
	}
	client.sendTo(server, "room again")
}

func TestRemoteKeysBoundsAndRights(t *testing.T) {
	const size = 4096
	rights := map[verbs.Opcode]verbs.Access{
		verbs.OpWrite: verbs.AccessRemoteWrite, verbs.OpRead: verbs.AccessRemoteRead, verbs.OpFetchAdd: verbs.AccessRemoteAtomic,
	}
	for op, right := range rights {
		for _, fault := range []string{"wrong key", "past the end", "before the start", "no right", "revoked", "other PD"} {
			t.Run(op.String()+"/"+fault, func(t *testing.T) {
				if op == verbs.OpFetchAdd {
					testenv.Require(t, verbs.CapAtomics)
				}
				client, server := connected(t)
				// The target is the middle page, so that a stray access shows.
				memory := server.bytes(0, 3*size)
				copy(memory, pattern(3*size, 1))
				pd, access := server.pd, allRights
				switch fault {
				case "no right":
					access &^= right
				case "other PD":
					pd = client.pd
				}
				target := own(pd.Register(memory[size:2*size], access)).in(t)
				remote := target.Remote()
				switch fault {
				case "wrong key":
					remote.Key ^= 0x5A5A00
				case "past the end":
					remote = remote.Add(size)
				case "before the start":
					remote = remote.Add(-8)
				case "revoked":
					require.NoError(t, target.Close())
				}
				client.post(verbs.SendWR{ID: 1, Opcode: op, SGEs: client.span(0, 8), Remote: remote, Add: 1})
				if isIWARP(t) {
					// A WRITE may have completed when TCP took it; the connection's end is the verdict.
					assert.True(t, client.completion().Err() != nil || op == verbs.OpWrite)
					assert.Equal(t, cmevents.EventDisconnected, client.nextEvent().Type)
				} else {
					client.fails(1, verbs.StatusRemoteAccess)
					// Soft-RoCE gives the completion a moment before it changes the state.
					testenv.Eventually(t, func() bool { return client.attr().State == verbs.StateError })
				}
				assert.Equal(t, pattern(3*size, 1), memory)
				assert.Equal(t, make([]byte, 8), client.bytes(0, 8))
			})
		}
	}
}

func TestAMessageLargerThanItsReceive(t *testing.T) {
	client, server := connected(t)
	copy(client.mr.Bytes(), pattern(100, 1))
	server.postRecv(1, server.span(0, 10))
	server.postRecv(2, server.span(1000, 1000))
	client.post(verbs.SendWR{SGEs: client.span(0, 100)})
	// Soft-RoCE reports it as an operation error.
	server.fails(1, verbs.StatusLocalLength, verbs.StatusLocalQPOperation)
	server.fails(2, verbs.StatusFlushed)
	assert.Equal(t, make([]byte, 90), server.bytes(10, 90))
}

func TestAReceiveNeedsLocalWrite(t *testing.T) {
	client, server := connected(t)
	readOnly := own(server.pd.NewMR(64, 0)).in(t)
	server.postRecv(1, []verbs.SGE{readOnly.SGE(0, 64)})
	client.post(verbs.SendWR{Inline: []byte("x")})
	assert.Error(t, server.completion().Err())
	assert.Equal(t, make([]byte, 64), readOnly.Bytes())
}

func TestClosingAnMRUnderAPostedReceiveFailsTheReceive(t *testing.T) {
	client, server := connected(t)
	server.postRecv(1, server.span(0, 64))
	require.NoError(t, server.mr.Close())
	assert.Nil(t, server.mr.Bytes())
	client.post(verbs.SendWR{Inline: []byte("x")})
	assert.Error(t, server.completion().Err())
}

func TestTheErrorStateFlushesReceivesInOrder(t *testing.T) {
	client, _ := connected(t)
	for id := range uint64(5) {
		client.postRecv(id, client.span(0, 8))
	}
	client.moveTo(verbs.StateError)
	for id := range uint64(5) {
		client.fails(id, verbs.StatusFlushed)
	}
	assert.Equal(t, verbs.StateError, client.attr().State)
}

func TestAnUnsignalledSendCompletesWhenFlushed(t *testing.T) {
	skipOnDriver(t, "siw", "accepts a request after the error, and never flushes it")
	client, server := newEnd(t), newEnd(t)
	client.config.SignalAll = false
	connect(client, server)
	client.moveTo(verbs.StateError)
	client.post(verbs.SendWR{ID: 7})
	client.fails(7, verbs.StatusFlushed)
}

func TestNoReceiveAndNoRetries(t *testing.T) {
	client, server := newEnd(t), newEnd(t)
	waits := client.device.Info().Capabilities.Has(verbs.CapWaitsForReceive)
	if waits && isIWARP(t) {
		t.Skip("iWARP has no RNR retry count")
	}
	server.param.RNRRetryCount = -1
	connect(client, server)
	client.post(verbs.SendWR{ID: 1, Inline: []byte("x")})
	if waits {
		client.fails(1, verbs.StatusRNRRetryExceeded)
	} else {
		assert.Equal(t, cmevents.EventDisconnected, client.nextEvent().Type)
	}
}

func TestCQOverrunIsAnAsyncEventForEverySubscriber(t *testing.T) {
	client, server := newEnd(t), newEnd(t)
	first, second := own(client.device.NewAsyncQueue()).in(t), own(client.device.NewAsyncQueue()).in(t)
	small := own(client.device.NewCQ(2, nil)).in(t)
	count := small.Entries() + 2
	client.config.RecvCQ, client.config.Limits.RecvDepth = small, count
	connect(client, server)
	require.NoError(t, errOf(client.qp.PostRecv(make([]verbs.RecvWR, count)...)))
	server.postRecv(1, nil)
	client.post(verbs.SendWR{})
	server.succeeds(1, verbs.CompletedRecv)
	server.post(make([]verbs.SendWR, count)...)
	assert.Same(t, small, awaitAsync(t, first, verbs.AsyncCQError).CQ)
	assert.Same(t, small, awaitAsync(t, second, verbs.AsyncCQError).CQ)
}
