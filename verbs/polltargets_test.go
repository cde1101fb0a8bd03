//go:build linux

package verbs

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnSRQKeepsAClosedMRPastItsDepthOnlyIfItHasSeveralCQs(t *testing.T) {
	soft, err := Open(Soft)
	require.NoError(t, err)
	devices, err := soft.Devices()
	require.NoError(t, err)
	d := &Device{deviceHandle: devices[0].deviceHandle, info: devices[0].info, pollWritesBuffers: true}
	pd, err := d.NewPD()
	require.NoError(t, err)
	defer pd.Close()
	one, other := new(CQ), new(CQ)
	for second, kept := range map[*CQ]bool{one: false, other: true} {
		srq, err := pd.NewSRQ(SRQConfig{})
		require.NoError(t, err)
		srq.noteRecvCQ(one)
		srq.noteRecvCQ(second)
		mr, err := pd.NewMR(64, AccessLocalWrite)
		require.NoError(t, err)
		_, err = srq.PostRecv(RecvWR{SGEs: []SGE{mr.SGE(0, 64)}})
		require.NoError(t, err)
		require.NoError(t, mr.Close())

		srq.recvTargets.count(2 * srq.Depth())
		assert.Equal(t, kept, mr.users > 0)
		require.NoError(t, srq.Close())
		assert.Zero(t, mr.users)
	}
}
