package conformance

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// sharingServer has an SRQ with four receives of 8 bytes, whose ids are their offsets.
func sharingServer(t *testing.T) (*end, *verbs.SRQ) {
	testenv.Require(t, verbs.CapSRQ)
	server := newEnd(t)
	srq := own(server.pd.NewSRQ(verbs.SRQConfig{Depth: 8})).in(t)
	server.config.SRQ = srq
	for offset := 0; offset < 32; offset += 8 {
		require.NoError(t, errOf(srq.PostRecv(verbs.RecvWR{ID: uint64(offset), SGEs: server.span(offset, 8)})))
	}
	return server, srq
}

func TestSRQServesSeveralQPsAndOutlivesOne(t *testing.T) {
	first, srq := sharingServer(t)
	second, clientA, clientB := *first, newEnd(t), newEnd(t)
	connect(clientA, first)
	connect(clientB, &second)
	assert.Same(t, srq, first.qp.SRQ())
	assert.ErrorContains(t, errOf(first.qp.PostRecv(verbs.RecvWR{})), "SRQ")
	assert.ErrorIs(t, srq.Close(), syscall.EBUSY)

	clientA.post(verbs.SendWR{Inline: []byte("from A")})
	first.succeeds(0, verbs.CompletedRecv)
	first.moveTo(verbs.StateError)
	clientB.post(verbs.SendWR{Inline: []byte("from B")})
	second.succeeds(8, verbs.CompletedRecv)
	assert.Equal(t, "from A\x00\x00from B", string(first.bytes(0, 14)))
	first.hasNoCompletion()
}

func TestSRQLimits(t *testing.T) {
	server, srq := sharingServer(t)
	posted, err := srq.PostRecv(make([]verbs.RecvWR, srq.Depth())...)
	assert.Equal(t, srq.Depth()-4, posted)
	assert.ErrorIs(t, err, verbs.ErrQueueFull)
	requireLimit(t, srq.SetLimit(srq.Depth()+1), "limit", srq.Depth())
	most := server.device.Info().MaxSRQDepth
	requireLimit(t, errOf(server.pd.NewSRQ(verbs.SRQConfig{Depth: most + 1})), "Depth", most)
}

func TestSRQLimitEventFiresOncePerArming(t *testing.T) {
	server, srq := sharingServer(t)
	client, async := newEnd(t), own(server.device.NewAsyncQueue()).in(t)
	connect(client, server)
	consume := func(id uint64) {
		client.post(verbs.SendWR{})
		server.succeeds(id, verbs.CompletedRecv)
	}
	require.NoError(t, srq.SetLimit(4))
	consume(0)
	assert.Same(t, srq, awaitAsync(t, async, verbs.AsyncSRQLimitReached).SRQ)
	consume(8)
	event, ok, err := async.Next()
	require.NoError(t, err)
	assert.False(t, ok, "%s", event)
	require.NoError(t, srq.SetLimit(2))
	consume(16)
	assert.Same(t, srq, awaitAsync(t, async, verbs.AsyncSRQLimitReached).SRQ)
}

func TestLastWQEEvent(t *testing.T) {
	testenv.Require(t, verbs.CapLastWQEEvent)
	server, _ := sharingServer(t)
	async := own(server.device.NewAsyncQueue()).in(t)
	connect(newEnd(t), server)
	server.moveTo(verbs.StateError)
	assert.Same(t, server.qp, awaitAsync(t, async, verbs.AsyncLastWQEReached).QP)
}
