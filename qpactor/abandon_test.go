package qpactor_test

import (
	"bytes"
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// sendAlone sends a message that, unless the credits have run out, shares its frame with no later one.
func sendAlone(t *testing.T, c *qpactor.Conn, data []byte) {
	t.Helper()
	require.NoError(t, c.Send(data))
	testenv.Eventually(t, func() bool { s := c.Stats(); return s.Queued == 0 || s.SendCredits == 0 })
}

// clog pauses the server, and sends it numbered messages until some have to stay in the queue. It returns their count.
func clog(t *testing.T, c, server *qpactor.Conn) (sent int) {
	t.Helper()
	server.Pause()
	for range c.Stats().SendCredits + 5 {
		sendAlone(t, c, []byte{byte(sent)})
		sent++
	}
	testenv.Eventually(t, func() bool { return c.Stats().Queued == 5 && c.Stats().InFlight == 0 })
	return sent
}

func TestAnOperationThatHasNotBegunIsDroppedWithItsContext(t *testing.T) {
	const size, rounds = 20_000, 4
	l, inbox := rig.NewLoop(t, loop.Config{}), rig.NewRecorder()
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, inbox.Handler())
	far := rig.Expose(t, server.Memory(), size, qpactor.AllowRead|qpactor.AllowWrite)
	// The buffers come from a loop that has no others in use.
	memory := rig.MemoryOn(t, l)
	operations := []func(context.Context, qpactor.Buffer) error{
		func(ctx context.Context, b qpactor.Buffer) error { return c.Read(ctx, b, far.Remote(), 0) },
		func(ctx context.Context, b qpactor.Buffer) error { return c.Write(ctx, far.Remote(), 0, b) },
		func(ctx context.Context, b qpactor.Buffer) error {
			return c.WriteBatch(ctx, []qpactor.Segment{{Local: b, Remote: far.Remote()}, {Local: b, Remote: far.Remote()}})
		},
		func(ctx context.Context, _ qpactor.Buffer) error { return c.Flush(ctx) },
	}
	sent := clog(t, c, server)
	for range rounds {
		before := c.Stats()
		ctx, giveUp := context.WithCancel(t.Context())
		results := make(chan error, len(operations))
		for _, operate := range operations {
			b, err := memory.NewBuffer(size)
			require.NoError(t, err)
			copy(b.Bytes(), bytes.Repeat([]byte{1}, size))
			go func() {
				err := operate(ctx, b)
				b.Release()
				results <- err
			}()
		}
		testenv.Eventually(t, func() bool { return c.Stats().Queued == before.Queued+len(operations) })
		giveUp()
		for range operations {
			require.ErrorIs(t, testenv.Receive(t, results), context.Canceled)
		}
		require.Zero(t, l.Stats().BuffersInUse)
		require.Equal(t, before.Queued, c.Stats().Queued)
		require.Equal(t, before.QueuedBytes, c.Stats().QueuedBytes)
		require.NoError(t, c.Send([]byte{byte(sent)}))
		sent++
	}

	server.Resume()
	for i := range sent {
		require.Equal(t, []byte{byte(i)}, testenv.Receive(t, inbox.Messages))
	}
	got := make([]byte, size)
	require.NoError(t, c.Read(testenv.Context(t), qpactor.Bytes(got), far.Remote(), 0))
	assert.Equal(t, make([]byte, size), got, "a WRITE that was dropped happened")
	assert.Zero(t, c.Stats().QueuedBytes)
}

func TestARegionIsLetGoWithTheContextOfAnOperationThatHasNotBegun(t *testing.T) {
	ends := rig.NewRecorder()
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, ends.Handler(), qpactor.Handler{})
	far, near := rig.Expose(t, server.Memory(), 4096, qpactor.AllowRead), rig.Expose(t, c.Memory(), 4096, qpactor.AllowRead)
	clog(t, c, server)
	ctx, giveUp := context.WithCancel(t.Context())
	result := make(chan error, 1)
	go func() { result <- c.Read(ctx, near.Buffer(0, 4096), far.Remote(), 0) }()
	testenv.Eventually(t, func() bool { return c.Stats().Queued == 6 })
	require.ErrorIs(t, near.Revoke(), qpactor.ErrInUse)
	giveUp()
	require.ErrorIs(t, testenv.Receive(t, result), context.Canceled)
	require.NoError(t, near.Revoke())

	c.Abort(nil)
	_ = testenv.Receive(t, ends.Closed)
	assert.Zero(t, c.Stats().QueuedBytes)
}
