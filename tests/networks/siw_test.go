package networks

import (
	"context"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// These meet the faults of Linux's siw. Where the library fails to avoid one, the guest's kernel crashes.

func requireSIW(t *testing.T) {
	if testenv.Device(t).Info().Driver != provider.DriverSIW {
		t.Skip("only siw has the fault")
	}
}

func TestADialFromSIWToAnotherProtocolFailsCleanly(t *testing.T) {
	requireSIW(t)
	ln, server := must(net.Listen("tcp", testenv.ListenAddr())), &http.Server{}
	var serving sync.WaitGroup
	serving.Go(func() { assert.ErrorIs(t, server.Serve(ln), http.ErrServerClosed) })
	defer serving.Wait()
	defer server.Close()
	// The line break makes the server answer siw's own request too.
	config := qpactor.Config{PrivateData: []byte("\r\n\r\n")}
	_, err := qpactor.Dial(testenv.Context(t), rig.NewLoop(t, loop.Config{}), ln.Addr().String(), config, qpactor.Handler{})
	assert.ErrorContains(t, err, "does not speak iWARP")
}

func TestADialFromSIWToASilentHostDoesNotHoldItsLoop(t *testing.T) {
	requireSIW(t)
	l := rig.NewLoop(t, loop.Config{})
	_, err := qpactor.Dial(testenv.Context(t), l, testenv.SilentAddr(t).String(), qpactor.Config{HandshakeTimeout: time.Second}, qpactor.Handler{})
	assert.ErrorIs(t, err, cmevents.ErrUnreachable)
	assert.NoError(t, l.Close())
}

func TestDialsThatAreGivenUpLeaveASIWListenerAlive(t *testing.T) {
	requireSIW(t)
	kernel, embedded := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{Provider: verbs.Soft})
	ln := must(qpactor.Listen(kernel, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{OnMessage: rig.Echo}))
	var dialling sync.WaitGroup
	for seed, dialer := range []rdmanet.Dialer{{Loop: kernel}, {Loop: embedded}, {Loop: embedded}, {Loop: kernel, Fallback: &rdmanet.Fallback{}}} {
		dialling.Go(func() {
			dice := rand.New(rand.NewPCG(uint64(seed), 0))
			for range 30 {
				ctx, cancel := context.WithTimeout(t.Context(), time.Duration(dice.Int64N(int64(40*time.Millisecond))))
				if c, err := dialer.DialContext(ctx, "tcp", ln.Addr().String()); err == nil {
					_ = c.Close()
				}
				cancel()
			}
		})
	}
	dialling.Wait()
	for _, l := range []*loop.Loop{kernel, embedded} {
		answers := rig.NewRecorder()
		require.NoError(t, rig.Dial(t, l, ln.Addr().String(), qpactor.Config{}, answers.Handler()).Send([]byte("alive")))
		assert.Equal(t, "alive", string(testenv.Receive(t, answers.Messages)))
	}
	assert.NoError(t, ln.Err())
}

func TestHealthChecksLeaveADefaultListenerAliveOnAHostWithSIW(t *testing.T) {
	requireSIW(t)
	t.Setenv("RDMALOOP_PROVIDER", "auto")
	l := rig.NewLoop(t, loop.Config{})
	require.Equal(t, verbs.Soft, l.Provider().Name())
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{})
	for range 100 {
		require.NoError(t, must(net.Dial("tcp", address)).Close())
	}
	rig.Dial(t, rig.NewLoop(t, loop.Config{Provider: verbs.RDMACore}), address, qpactor.Config{}, qpactor.Handler{})
}
