package reactor

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestADeviceMayFailWhileItsChannelIsUnwatched(t *testing.T) {
	stack := faulty.Wrap(testenv.Provider(t), faulty.Config{})
	name, unregister := stack.Register()
	t.Cleanup(unregister)
	opened, err := verbs.Open(name)
	require.NoError(t, err)
	devices, err := opened.Devices()
	require.NoError(t, err)
	r := newReactorOn(t, opened, 1)
	d, err := r.Queues.Device(devices[0])
	require.NoError(t, err)
	defer d.Release()

	r.Post(func() {
		r.Queues.UnwatchChannels()
		stack.FailNth(faulty.NextCQEvent, 1, syscall.EIO)
		r.Queues.WatchChannels()
	})
	turns(t, r)
	assert.ErrorIs(t, d.Err(), syscall.EIO)
}
