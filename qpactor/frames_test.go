package qpactor_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestFramesAreLargerOnlyWhereReceivesAreSharedAndMemoryIsAmple(t *testing.T) {
	testenv.Require(t, verbs.CapSRQ|verbs.CapWaitsForReceive)
	ample := 32 << 10
	if limit, limited := sys.LockedMemoryLimit(); limited && limit-limit/8 < 128<<20 && testenv.Device(t).Info().Capabilities.Has(verbs.CapPinsMemory) {
		ample = 8 << 10
	}
	for name, server := range map[string]struct {
		limit  int64
		config qpactor.Config
		frame  int
	}{
		"ample":           {0, qpactor.Config{}, ample},
		"8 MiB":           {8 << 20, qpactor.Config{}, 8 << 10},
		"8 MiB, unshared": {8 << 20, qpactor.Config{SharedRecvDepth: -1}, 1 << 10},
		"chosen":          {0, qpactor.Config{RecvSize: 300}, 300},
	} {
		t.Run(name, func(t *testing.T) {
			ln := rig.Listen(t, rig.NewLoop(t, loop.Config{MemoryLimit: server.limit}), server.config, qpactor.Handler{})
			assert.Equal(t, server.frame, rig.Dial(t, rig.NewLoop(t, loop.Config{}), ln, qpactor.Config{}, qpactor.Handler{}).FrameSize())
		})
	}
}

func TestASenderWithLittleMemoryKeepsItsFramesSmall(t *testing.T) {
	received := rig.NewRecorder()
	ln := rig.Listen(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{RecvSize: 64 << 10}, received.Handler())
	c := rig.Dial(t, rig.NewLoop(t, loop.Config{MemoryLimit: 256 << 10}), ln, qpactor.Config{SharedRecvDepth: -1}, qpactor.Handler{})
	assert.Equal(t, 8<<10, c.FrameSize())
	message := bytes.Repeat([]byte("frame"), 100_000)
	require.NoError(t, c.Send(message))
	assert.Equal(t, message, testenv.Receive(t, received.Messages))
}
