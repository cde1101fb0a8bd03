package dispatch

import (
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// failHandleAmidACallback has a callback send to a new peer, and block while the making of that peer's address handle fails.
// It reports whether the callback ran on the goroutine that polls.
func failHandleAmidACallback(t *testing.T) (onPoller bool) {
	// Only the first few sends of a callback are posted at once.
	const sends = 8
	device, name := rig.Faulty(t, faulty.Config{})
	near, far := rig.NewLoop(t, loop.Config{Provider: name}), rig.NewLoop(t, loop.Config{})
	w := newWitness(t, near, far)
	polled, failed, sent := make(chan bool, 1), make(chan error, sends), make(chan struct{})
	allSent := sync.OnceFunc(func() { close(sent) })
	defer allSent()
	config := qpactor.EndpointConfig{RecvDepth: fewReceives}
	e := rig.OpenEndpoint(t, near, config, qpactor.EndpointHandler{
		OnSendError: func(_ *qpactor.Endpoint, _ qpactor.Peer, err error) { failed <- err },
		OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
			polls := w.callerPolls()
			if len(d.Data) > 0 {
				for range sends {
					assert.NoError(t, e.Send(d.From, d.Data))
				}
				allSent()
				time.Sleep(20 * time.Millisecond)
			}
			polled <- polls
		},
	})
	peer := rig.OpenEndpoint(t, far, config, qpactor.EndpointHandler{})
	back := rig.PeerOf(t, peer, e)
	device.SetHook(func(call faulty.Call) error {
		if call != faulty.NewAH {
			return nil
		}
		<-sent
		return syscall.EHOSTUNREACH
	})
	for range warmUp {
		require.NoError(t, peer.Send(back, nil))
		testenv.Receive(t, polled)
	}
	w.look(t)
	require.NoError(t, peer.Send(back, []byte("reply")))
	for range sends {
		require.ErrorIs(t, testenv.Receive(t, failed), syscall.EHOSTUNREACH)
	}
	return testenv.Receive(t, polled)
}

func TestRepliesFailOneByOneIfTheirHandleFailsWhileTheirCallbackBlocks(t *testing.T) {
	skipInGuest(t)
	for range 5 {
		if failHandleAmidACallback(t) {
			return
		}
	}
	t.Skip("each had its result, but the callback never ran on the goroutine that polls")
}
