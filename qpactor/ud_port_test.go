package qpactor_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestAddressHandlesAreRemadeAfterAPortEvent(t *testing.T) {
	l, stack := faultyUDLoop(t, faulty.Config{})
	got := newUDRecorder()
	e := rig.OpenEndpoint(t, l, udConfig{}, udHandler{})
	to := rig.PeerOf(t, e, rig.OpenEndpoint(t, l, udConfig{}, got.Handler()))
	for i, event := range []provider.AsyncType{provider.AsyncGIDChange, provider.AsyncLIDChange, provider.AsyncClientReregister} {
		for range 2 {
			require.NoError(t, e.Send(to, nil))
			testenv.Receive(t, got.datagrams)
		}
		require.EqualValues(t, i+1, e.Stats().HandlesMade)
		stack.RaisePortEvent(event)
		testenv.Eventually(t, func() bool { return stack.Open()["AH"] == 0 }, "the handle outlived the event")
	}
}

func TestAddressHandlesExpireUnderTrafficAndLoseNothing(t *testing.T) {
	l, stack := faultyUDLoop(t, faulty.Config{})
	got := newUDRecorder()
	e := rig.OpenEndpoint(t, l, udConfig{}, udHandler{})
	to := rig.PeerOf(t, e, rig.OpenEndpoint(t, l, udConfig{}, got.Handler()))
	qpactor.SetHandleLife(e, time.Millisecond)
	const burst = 8
	for ctx := testenv.Context(t); e.Stats().HandlesMade < 20; {
		require.NoError(t, ctx.Err(), "the handles do not expire")
		for range burst {
			require.NoError(t, e.Send(to, nil))
		}
		for range burst {
			testenv.Receive(t, got.datagrams)
		}
	}
	require.NoError(t, e.Flush(testenv.Context(t)))
	testenv.Eventually(t, func() bool { return stack.Open()["AH"] == 0 }, "an idle handle is kept")
}
