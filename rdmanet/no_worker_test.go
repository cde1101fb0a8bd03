package rdmanet_test

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

func TestAStreamsWholeLifeNeedsNoWorker(t *testing.T) {
	// This is enough for the reader to pause the connection, and for the writer to wait.
	const size = 3 << 20
	l := rig.NewLoop(t, loop.Config{Workers: 1})
	ln := listen(t, rdmanet.ListenConfig{Loop: l, Linger: time.Minute})
	echoed := inBackground(func() error {
		c, err := ln.Accept()
		if err != nil {
			return err
		}
		if err := readPattern(c, size); err != nil {
			return err
		}
		must(io.Copy(c, pattern(size)))
		return c.Close()
	})

	// The loop's only worker is the client.
	result := make(chan error, 1)
	require.NoError(t, l.Do(func() {
		c, err := (&rdmanet.Dialer{Loop: l}).DialContext(testenv.Context(t), "tcp", ln.Addr().String())
		if err != nil {
			result <- err
			return
		}
		defer c.Close()
		must(io.Copy(c, pattern(size)))
		must(0, c.(*rdmanet.Conn).CloseWrite())
		result <- readPattern(c, size)
	}))
	require.NoError(t, testenv.Receive(t, result, "the callback's return"))
	assert.NoError(t, echoed())
}

func TestACallbackOnTheOnlyWorkerAccepts(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{Workers: 1})
	ln := listen(t, rdmanet.ListenConfig{Loop: l})
	waiting, result := make(chan struct{}), make(chan error, 1)
	require.NoError(t, l.Do(func() {
		close(waiting)
		c, err := ln.Accept()
		if err == nil {
			err = c.Close()
		}
		result <- err
	}))
	testenv.Receive(t, waiting)
	client := dial(t, rdmanet.Dialer{}, ln)
	require.NoError(t, testenv.Receive(t, result, "the callback's return"))
	assert.ErrorIs(t, readByte(client), io.EOF)
}
