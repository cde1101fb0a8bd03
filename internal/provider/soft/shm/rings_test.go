//go:build linux

package shm_test

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/shm"
)

func newRings(t *testing.T) (creator, joiner *shm.Rings) {
	mailbox, err := shm.NewMailbox()
	require.NoError(t, err)
	defer mailbox.Close()
	creator, err = shm.Create(mailbox.Address)
	require.NoError(t, err)
	t.Cleanup(creator.Close)
	joiner, err = mailbox.Join()
	require.NoError(t, err)
	t.Cleanup(joiner.Close)
	return creator, joiner
}

// hasRung reports whether the doorbell has been rung since the last call.
func hasRung(doorbell shm.Doorbell) bool {
	var ticks [8]byte
	_, err := unix.Read(int(doorbell), ticks[:])
	return err == nil
}

// spinUntil keeps its CPU for a while, so that both ends of a round run at the same moment.
func spinUntil(condition func() bool) {
	for spins := 0; !condition(); spins++ {
		if spins > 1000 {
			runtime.Gosched()
		}
	}
}

func TestAReaderThatRestsJustAsTheWriterPublishesIsWoken(t *testing.T) {
	writer, reader := newRings(t)
	var begun, published atomic.Int64
	var over atomic.Bool
	var writing sync.WaitGroup
	defer writing.Wait()
	defer over.Store(true)
	writing.Go(func() {
		for round := int64(1); !over.Load(); round++ {
			writer.Put([]byte{1})
			spinUntil(func() bool { return begun.Load() == round || over.Load() })
			writer.Publish()
			published.Store(round)
		}
	})

	hasRung(reader.Doorbell) // Joining has rung it.
	// A round takes microseconds on two free CPUs, and far longer on a busy host.
	end := time.Now().Add(500 * time.Millisecond)
	for round := int64(1); time.Now().Before(end); round++ {
		begun.Store(round)
		// The delay differs from round to round, so that some rounds hit the narrow window.
		for range round % 16 {
			reader.HasBytes()
		}
		reader.SetWants(shm.WantsBytes)
		spinUntil(func() bool { return published.Load() == round })
		require.True(t, hasRung(reader.Doorbell), "round %d", round)
		reader.SetWants(0)
		require.Equal(t, 1, reader.Take(make([]byte, 1)))
		reader.Acknowledge()
	}
}
