//go:build linux

package soft_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

func TestAnSRQFillsItsNewestReceiveFirstWhenAsked(t *testing.T) {
	d := softtest.NewDevice(t)
	client, server := softtest.NewEnd(t, d), softtest.NewEnd(t, d)
	server.SRQ = softtest.Own(server.PD.NewSRQ(4, 2))(t)
	server.SRQ.(provider.ReceiveStack).FillNewestFirst()
	softtest.Connect(client, server)
	server.Receive(0, 8)
	server.Batch.Recvs = append(server.Batch.Recvs, provider.RecvWR{ID: 100, Count: 2})
	server.Batch.SGEs = append(server.Batch.SGEs, server.SGE(100, 2), server.SGE(200, 2))
	require.NoError(t, server.Submit(provider.List{SRQ: server.SRQ, Recv: true, Count: 1}))

	copy(client.Mem, "abcd")
	for _, want := range []uint64{100, 0} {
		client.Send(0, 4)
		assert.Equal(t, want, server.Success().ID)
	}
	assert.Equal(t, "ab cd abcd", string(server.Mem[100:102])+" "+string(server.Mem[200:202])+" "+string(server.Mem[:4]))
}
