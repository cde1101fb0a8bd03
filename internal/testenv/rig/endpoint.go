package rig

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// OpenEndpoint opens an endpoint, by default on testenv.Host. It skips the test on a device without
// UD.
func OpenEndpoint(
	t testing.TB, l *loop.Loop, config qpactor.EndpointConfig, handler qpactor.EndpointHandler,
) *qpactor.Endpoint {
	t.Helper()
	testenv.Require(t, verbs.CapUD)
	if !config.LocalAddr.IsValid() {
		config.LocalAddr = testenv.Host()
	}
	e, err := qpactor.OpenEndpoint(l, config, handler)
	require.NoError(t, err)
	return e
}

// ListenEndpoints listens on a free port, and returns the address to dial. It skips the test on a
// device without UD.
func ListenEndpoints(
	t testing.TB, l *loop.Loop, config qpactor.EndpointConfig, handler qpactor.EndpointHandler,
) string {
	t.Helper()
	testenv.Require(t, verbs.CapUD)
	ln, err := qpactor.ListenEndpoints(l, testenv.ListenAddr(), config, handler)
	require.NoError(t, err)
	return ln.Addr().String()
}

// DialEndpoint opens an endpoint whose peer is the listener's at address.
func DialEndpoint(
	t testing.TB, l *loop.Loop, address string, config qpactor.EndpointConfig, handler qpactor.EndpointHandler,
) *qpactor.Endpoint {
	t.Helper()
	e, err := qpactor.DialEndpoint(testenv.Context(t), l, address, config, handler)
	require.NoError(t, err)
	return e
}

// PeerOf returns the address by which one endpoint reaches another.
func PeerOf(t testing.TB, from, to *qpactor.Endpoint) qpactor.Peer {
	t.Helper()
	peer, err := from.PeerAt(to.LocalAddr(), to.QPNumber(), to.QKey())
	require.NoError(t, err)
	return peer
}

// OpenMulticast opens an endpoint on testenv.Host. It skips the test on a device without multicast.
func OpenMulticast(t testing.TB, l *loop.Loop, config mcast.Config, handler mcast.Handler) *mcast.Endpoint {
	t.Helper()
	testenv.Require(t, verbs.CapMulticast)
	config.LocalAddr = testenv.Host()
	e, err := mcast.Open(l, config, handler)
	require.NoError(t, err)
	return e
}

// Join joins a group.
func Join(t testing.TB, e *mcast.Endpoint, group string, config mcast.JoinConfig) *mcast.Group {
	t.Helper()
	g, err := e.Join(testenv.Context(t), group, config)
	require.NoError(t, err)
	return g
}
