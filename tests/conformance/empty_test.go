package conformance

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestAnEmptyReadLeavesTheBuffersOfEarlierOnesAlone(t *testing.T) {
	client, server := connected(t)
	copy(server.bytes(0, 64), pattern(64, 1))
	// Each round goes through every slot of the send queue.
	for _, sges := range [][]verbs.SGE{client.span(0, 64), nil} {
		clear(client.bytes(0, 64))
		for range client.qp.Limits().SendDepth {
			client.post(verbs.SendWR{ID: 1, Opcode: verbs.OpRead, SGEs: sges, Remote: server.mr.Remote()})
			client.succeeds(1, verbs.CompletedRead)
		}
	}
	require.Equal(t, make([]byte, 64), client.bytes(0, 64))
}
