package qpactor_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestARegionOnOneLoopAndDeviceHasOneDescriptor(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	devices, err := l.Provider().Devices()
	require.NoError(t, err)
	if len(devices) != 1 {
		t.Skip("the region would have a descriptor for each device")
	}
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	want := testenv.Pattern(1, 1000)
	region, err := qpactor.Register(want, qpactor.AllowRead, l)
	require.NoError(t, err)
	defer region.Close()

	got := make([]byte, len(want))
	require.NoError(t, c.Read(testenv.Context(t), qpactor.Bytes(got), region.Remote(), 0))
	assert.Equal(t, want, got)

	require.NoError(t, region.Revoke())
	_, err = region.Remote().MarshalBinary()
	assert.ErrorContains(t, err, "RemoteOn")
}

func TestRemoteOfARegionWithSeveralDescriptorsFailsWithItsRemedy(t *testing.T) {
	const remedy = "RemoteOn(conn.Memory())"
	l := rig.NewLoop(t, loop.Config{})
	c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	rights := qpactor.AllowRead | qpactor.AllowWrite
	region, err := qpactor.Register(make([]byte, 1000), rights, l, rig.NewLoop(t, loop.Config{}))
	require.NoError(t, err)
	defer region.Close()

	encoded, err := region.Remote().MarshalBinary()
	assert.ErrorContains(t, err, remedy)
	// A program that ignores that error sends the descriptor, and then its peer is told.
	var received qpactor.Remote
	require.NoError(t, received.UnmarshalBinary(encoded))

	ctx := testenv.Context(t)
	local := qpactor.Bytes(make([]byte, 8))
	for _, remote := range []qpactor.Remote{region.Remote(), received} {
		for _, err := range []error{c.Read(ctx, local, remote, 0), c.Write(ctx, remote, 0, local)} {
			assert.ErrorIs(t, err, qpactor.ErrNoRight)
			assert.ErrorContains(t, err, remedy)
		}
		_, err = remote.Slice(0, 8)
		assert.ErrorIs(t, err, qpactor.ErrOutOfBounds)
		assert.ErrorContains(t, err, remedy)
	}
	assert.NoError(t, c.Flush(ctx), "the connection carries on")
}

func TestTheZeroRemoteCanBeSent(t *testing.T) {
	encoded, err := qpactor.Remote{}.MarshalBinary()
	require.NoError(t, err)
	received := qpactor.Remote{Length: 1}
	require.NoError(t, received.UnmarshalBinary(encoded))
	assert.Zero(t, received)
}

func TestARangeThatIsOutOfBoundsNamesItsConvention(t *testing.T) {
	region, err := qpactor.Memory{}.Grant(qpactor.Bytes(make([]byte, 100)), 0)
	require.NoError(t, err)
	defer region.Close()

	assert.PanicsWithValue(t,
		"qpactor: Region.Buffer(60, 80) is out of range for 100 bytes; it takes an offset and a length",
		func() { region.Buffer(60, 80) })
	assert.PanicsWithValue(t,
		"qpactor: Buffer.Slice(60, 20) is out of range for 100 bytes; it takes a start and an end, as b[start:end] does",
		func() { region.Buffer(0, 100).Slice(60, 20) })
	_, err = qpactor.Remote{Length: 100}.Slice(60, 80)
	assert.ErrorIs(t, err, qpactor.ErrOutOfBounds)
	assert.ErrorContains(t, err, "Remote.Slice takes an offset and a length")

	for _, bad := range [][2]int{{-1, 1}, {1, -1}, {101, 0}, {1, math.MaxInt}, {math.MaxInt, math.MaxInt}} {
		assert.Panics(t, func() { region.Buffer(bad[0], bad[1]) }, "%v", bad)
	}
	assert.Zero(t, region.Buffer(100, 0).Len())
	assert.Equal(t, 20, cap(region.Buffer(60, 20).Bytes()))
}
