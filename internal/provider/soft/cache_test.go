//go:build linux

package soft

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// flood is a socket that always has half a drive's worth to read.
type flood struct{ served int }

func (f *flood) ready(_ sys.Readiness, e *engine) {
	f.served++
	e.bytesRead += bytesPerDrive / 2
}

func TestDrivesAreShortAndFloodedSocketsTakeTurns(t *testing.T) {
	e := &engine{fd: own(sys.NewSet())(t).FD(), sources: map[int32]member{}}
	floods := make([]flood, 2*len(e.events))
	for i := range floods {
		socket := own(sys.NewEventFD())(t)
		socket.Raise()
		require.NoError(t, e.change(int(socket), &floods[i], 0, sys.Readable))
	}
	const rounds = 3
	for range rounds * len(floods) / 2 {
		e.drive()
	}
	for i := range floods {
		assert.Equal(t, rounds, floods[i].served, "socket %d", i)
	}
}

func TestAnSRQFillsItsNewestReceiveFirstWhenAsked(t *testing.T) {
	d := testDevice(t)
	client, server := newEnd(t, d), newEnd(t, d)
	server.srq = own(server.pd.NewSRQ(4, 2))(t)
	server.srq.(provider.ReceiveStack).FillNewestFirst()
	connect(client, server)
	server.receive(0, 8)
	server.batch.Recvs = append(server.batch.Recvs, provider.RecvWR{ID: 100, Count: 2})
	server.batch.SGEs = append(server.batch.SGEs, server.sge(100, 2), server.sge(200, 2))
	require.NoError(t, server.submit(provider.List{SRQ: server.srq, Recv: true, Count: 1}))

	copy(client.mem, "abcd")
	for _, want := range []uint64{100, 0} {
		client.send(0, 4)
		assert.Equal(t, want, server.success().ID)
	}
	assert.Equal(t, "ab cd abcd", string(server.mem[100:102])+" "+string(server.mem[200:202])+" "+string(server.mem[:4]))
}

func TestRegionsThatShareAPlaceInTheCacheStayApart(t *testing.T) {
	e := newEnd(t, testDevice(t))
	domain := e.pd.(*pd)
	// With more regions than places, some must share one.
	regions := make([]provider.MR, len(e.dev.keys.recent)+1)
	for i := range regions {
		regions[i] = own(domain.Register(e.mem[i:][:1], allAccess|provider.AccessVetted))(t)
	}
	find := func(i int) error {
		_, err := domain.find(provider.SGE{Addr: e.addr(i), Length: 1, LKey: regions[i].LKey()}, 0)
		return err
	}
	for i := range regions {
		require.NoError(t, find(i))
	}
	for i := range regions {
		require.NoError(t, find(i))
		require.NoError(t, regions[i].Close())
		require.ErrorIs(t, find(i), iwarp.FaultSTag)
	}
}
