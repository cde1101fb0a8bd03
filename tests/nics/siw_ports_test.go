//go:build cgo && linux

package nics

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// The imitation has no sockets, so these tests open the ones that the driver would meet or hold.

const siwAddress = host + ":7471"

func TestSIWNeverDialsAPortThatAnswersInAnotherProtocol(t *testing.T) {
	needs(t, provider.QuirkDialNeedsProbe, siw, "the driver dialled the port", func(t *testing.T, _ nic) {
		tcp := must(net.Listen("tcp", siwAddress))
		defer tcp.Close()
		go func() {
			if c, err := tcp.Accept(); err == nil {
				_, _ = io.WriteString(c, "SSH-2.0-OpenSSH_9.2p1 Debian\r\n")
				_, _ = io.Copy(io.Discard, c)
				_ = c.Close()
			}
		}()
		_, err := qpactor.Dial(t.Context(), openLoop(t, loop.Config{}), siwAddress, qpactor.Config{}, qpactor.Handler{})
		require.ErrorContains(t, err, "does not speak iWARP", "the driver dialled the port")
	})
}

func TestAListenerThatSIWDropsSaysSo(t *testing.T) {
	needs(t, provider.QuirkListenerCanDie, siw, "the listener died unseen", func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		listen := func(address string) (*qpactor.Listener, net.Listener) {
			socket := must(net.Listen("tcp4", address))
			return must(qpactor.Listen(l, address, qpactor.Config{}, qpactor.Handler{})), socket
		}
		healthy, kept := listen(host + ":7470")
		defer kept.Close()
		bound, first := listen(siwAddress)
		wildcard, second := listen(":7472")
		require.NoError(t, first.Close())
		require.NoError(t, second.Close())
		for _, ln := range []*qpactor.Listener{bound, wildcard} {
			require.Eventually(t, func() bool { return ln.Err() != nil }, max(symptomWait, 1500*time.Millisecond), time.Millisecond, "the listener died unseen")
			require.ErrorContains(t, ln.Err(), "the siw driver has closed its socket")
			require.NoError(t, ln.ID().Close()) // The listener leaves it open, for the real driver's sake.
		}
		require.NoError(t, healthy.Err())
	})
}
