package qpactor_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestARegionThatTheDeviceWouldNotLetGoIsDoneWithItsLoop(t *testing.T) {
	stack, name := rig.Faulty(t, faulty.Config{})
	l := rig.NewLoop(t, loop.Config{Provider: name})
	region, err := qpactor.Register(make([]byte, 4096), qpactor.AllowRead, l)
	require.NoError(t, err)
	stack.FailNth(faulty.Close, 1, syscall.EIO)
	require.ErrorIs(t, region.Close(), syscall.EIO)
	select {
	case <-region.Done():
		assert.Fail(t, "done while the device still has it")
	default:
	}
	require.NoError(t, l.Close())
	testenv.Receive(t, region.Done())
}

func TestARepeatedRevokeDoesNotDeregisterARegionThatIsInUse(t *testing.T) {
	stack, name := rig.Faulty(t, faulty.Config{})
	region, err := qpactor.Register(make([]byte, 4096), qpactor.AllowRead, rig.NewLoop(t, loop.Config{Provider: name}))
	require.NoError(t, err)
	defer region.Close()
	stack.FailNth(faulty.Close, 1, syscall.EIO)
	require.ErrorIs(t, region.Revoke(), syscall.EIO)

	// The registration is still there, so a send that began at this point would use its key.
	user, err := qpactor.Memory{}.Grant(region.Buffer(0, 4096), 0)
	require.NoError(t, err)
	assert.ErrorIs(t, region.Revoke(), qpactor.ErrInUse)
	require.NoError(t, user.Close())
	assert.NoError(t, region.Revoke())
}
