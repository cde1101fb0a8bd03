//go:build race

package qpactor_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
)

func TestRaceBuildsPoisonReleasedBuffers(t *testing.T) {
	b, err := rig.MemoryOn(t, rig.NewLoop(t, loop.Config{})).NewBuffer(100)
	require.NoError(t, err)
	stale := b.Bytes()
	clear(stale)
	require.True(t, b.Release())
	assert.Equal(t, bytes.Repeat([]byte{0xDB}, 100), stale)
}
