// Package rig sets up loops, connections and endpoints for tests, on the provider
// that package testenv picks. Each func fails the test instead of returning an
// error, and what it makes ends with the test.
package rig

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// NewLoop starts a loop, and closes it when the test ends. The test fails if the loop then still
// holds a connection, an endpoint or memory.
func NewLoop(t testing.TB, config loop.Config) *loop.Loop {
	t.Helper()
	l, err := loop.New(config)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = l.Close() // A test may leave connections that have to be aborted.
		requireReleased(t, l)
	})
	return l
}

// NewGroup starts a group of loops, and closes it when the test ends. The test fails if one of the
// loops then still holds a connection, an endpoint or memory.
func NewGroup(t testing.TB, size int, config loop.Config) *loop.Group {
	t.Helper()
	g, err := loop.NewGroup(size, config)
	require.NoError(t, err)
	t.Cleanup(func() {
		_ = g.Close()
		for _, l := range g.Loops() {
			requireReleased(t, l)
		}
	})
	return g
}

// NewTidyLoop starts a loop with [NewLoop], and also fails the test if closing the loop has to
// abort anything.
func NewTidyLoop(t testing.TB, config loop.Config) *loop.Loop {
	t.Helper()
	l := NewLoop(t, config)
	t.Cleanup(func() { assert.NoError(t, l.Close()) })
	return l
}

func requireReleased(t testing.TB, l *loop.Loop) {
	t.Helper()
	testenv.Receive(t, l.Done(), "the end of the loop")
	stats := l.Stats()
	assert.Zero(t, stats.Conns, "connections")
	assert.Zero(t, stats.Endpoints, "endpoints")
	assert.Zero(t, stats.BuffersInUse, "buffers in use")
	assert.Zero(t, stats.RegisteredBytes, "registered bytes")
	assert.Zero(t, stats.ReassemblyBytes, "bytes in reassembly")
}

// Faulty wraps the provider under test in one that fails on demand, and returns its
// name for loop.Config. Nothing may be left open on it when the test ends.
func Faulty(t testing.TB, config faulty.Config) (*faulty.Provider, verbs.ProviderName) {
	t.Helper()
	stack := faulty.Wrap(testenv.Provider(t), config)
	name, unregister := stack.Register()
	t.Cleanup(func() {
		unregister()
		assert.Empty(t, stack.Open(), "left open on the provider")
	})
	return stack, name
}

// EachDispatch runs test with callbacks on workers, and with callbacks on the reactor.
func EachDispatch(t *testing.T, test func(t *testing.T, config loop.Config)) {
	t.Run("pool", func(t *testing.T) { test(t, loop.Config{}) })
	t.Run("inline", func(t *testing.T) { test(t, loop.Config{Inline: true}) })
}
