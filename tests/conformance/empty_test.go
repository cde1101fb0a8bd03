package conformance

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestAnEmptyReadLeavesTheBuffersOfEarlierOnesAlone(t *testing.T) {
	client, server := connected(t)
	copy(server.bytes(0, 64), pattern(64, 1))
	readInEverySlot := func(sges []verbs.SGE) {
		clear(client.bytes(0, 64))
		for range client.qp.Limits().SendDepth {
			client.post(verbs.SendWR{ID: 1, Opcode: verbs.OpRead, SGEs: sges, Remote: server.mr.Remote()})
			client.succeeds(1, verbs.CompletedRead)
		}
	}
	readInEverySlot(client.span(0, 64))
	// siw can answer an empty READ with what it sent last, so let that be nothing.
	client.postRecv(2, nil)
	server.post(verbs.SendWR{ID: 3})
	client.succeeds(2, verbs.CompletedRecv)
	readInEverySlot(nil)
	require.Equal(t, make([]byte, 64), client.bytes(0, 64))
}
