//go:build linux

package softtest

import (
	"bytes"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// MappedRings returns how many connections' rings a process has mapped. Each end counts.
func MappedRings(t testing.TB, pid int) int {
	t.Helper()
	mappings, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	require.NoError(t, err)
	return bytes.Count(mappings, []byte("/memfd:rdmaloop"))
}

// Carrier returns what moves the bytes of the end's QP.
func (e *End) Carrier() provider.Carrier { return provider.CarrierOf(e.QP) }

// AwaitCarrier waits until the end's QP has that carrier. It makes no traffic.
func (e *End) AwaitCarrier(want provider.Carrier) {
	e.T.Helper()
	deadline := time.Now().Add(Timeout)
	for e.Carrier() != want {
		require.True(e.T, time.Now().Before(deadline), "the carrier is %q, and not %q", e.Carrier(), want)
		time.Sleep(100 * time.Microsecond)
	}
}

// Exchange sends one small message each way between two connected ends.
func Exchange(a, b *End) {
	a.T.Helper()
	for _, way := range [][2]*End{{a, b}, {b, a}} {
		sender, receiver := way[0], way[1]
		receiver.Receive(0, 8)
		sender.Send(0, 8)
		sender.Success()
		receiver.Success()
	}
}

// ExchangeUntil keeps a connection busy until both of its ends have that carrier.
func ExchangeUntil(a, b *End, want provider.Carrier) {
	a.T.Helper()
	deadline := time.Now().Add(Timeout)
	for a.Carrier() != want || b.Carrier() != want {
		require.True(a.T, time.Now().Before(deadline),
			"the carriers are %q and %q, and not %q", a.Carrier(), b.Carrier(), want)
		Exchange(a, b)
	}
	Exchange(a, b)
}
