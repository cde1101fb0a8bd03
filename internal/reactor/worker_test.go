package reactor

import (
	"syscall"
	"testing"
	"time"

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

func TestSlowPostedFuncsGiveWayToAPass(t *testing.T) {
	const posted = 100
	r := &Reactor{epoch: time.Now()}
	ran := 0
	for range posted {
		r.Post(func() {
			ran++
			// Each func moves the reactor's clock on by a millisecond.
			r.epoch = r.epoch.Add(-time.Millisecond)
		})
	}
	r.runPosted()
	require.Less(t, ran, posted)
	for r.hasPosted.Load() {
		r.runPosted()
	}
	require.Equal(t, posted, ran)
}
