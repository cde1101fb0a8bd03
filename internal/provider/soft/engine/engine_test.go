//go:build linux

package engine

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// flood is a socket that always has half a drive's worth to read.
type flood struct{ served int }

func (f *flood) Ready(_ sys.Readiness, e *Engine) {
	f.served++
	e.CountRead(bytesPerDrive / 2)
}

func TestDrivesAreShortAndFloodedSocketsTakeTurns(t *testing.T) {
	set, err := sys.NewSet()
	require.NoError(t, err)
	defer set.Close()
	// This engine has no pump, so only Drive serves it.
	e := &Engine{fd: set.FD(), members: map[int32]member{}}
	floods := make([]flood, 2*len(e.events))
	for i := range floods {
		socket, err := sys.NewEventFD()
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, socket.Close()) })
		socket.Raise()
		watch := &Watch{FD: int(socket), Source: &floods[i], RecvEngine: e, SendEngine: e}
		require.NoError(t, watch.Want(sys.Readable))
	}
	const rounds = 3
	for range rounds * len(floods) / 2 {
		e.Drive(Polling)
	}
	for i := range floods {
		assert.Equal(t, rounds, floods[i].served, "socket %d", i)
	}
}
