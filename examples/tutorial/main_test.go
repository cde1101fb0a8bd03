package main

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "tutorial", Main: main}) }

func TestTheServiceRunsAsTheTutorialShows(t *testing.T) {
	server := testenv.Start(t, "tutorial", "serve", testenv.ListenAddr())
	address := server.WaitFor("listening on")

	put := testenv.Start(t, "tutorial", "put", address, "resize photo 17")
	require.Zero(t, put.Wait(), put.Output())
	take := testenv.Start(t, "tutorial", "take", address)
	require.Zero(t, take.Wait(), take.Output())
	assert.Equal(t, "resize photo 17\n", take.Output())

	refused := testenv.Start(t, "tutorial", "put", address, "")
	assert.Equal(t, 1, refused.Wait())
	assert.Contains(t, refused.Output(), errEmptyJob.Message)

	require.NoError(t, server.Process.Signal(syscall.SIGTERM))
	assert.Zero(t, server.Wait(), server.Output())
}

func TestAWrongCommandLinePrintsTheUsage(t *testing.T) {
	child := testenv.Start(t, "tutorial", "put")
	assert.Equal(t, 1, child.Wait())
	assert.Contains(t, child.Output(), "usage:")
}
