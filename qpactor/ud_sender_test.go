package qpactor_test

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestEachDatagramNamesItsOwnSenderWhenHostsTakeTurns(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("the guest has one address of each family")
	}
	l, senders := rig.NewLoop(t, loop.Config{}), make(chan qpactor.Peer, 1)
	server := rig.OpenEndpoint(t, l, qpactor.EndpointConfig{}, qpactor.EndpointHandler{
		OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { senders <- d.From },
	})
	var clients []*qpactor.Endpoint
	for _, host := range []string{"127.0.0.2", "127.0.0.2", "127.0.0.3"} {
		clients = append(clients, rig.OpenEndpoint(t, l, qpactor.EndpointConfig{LocalAddr: netip.MustParseAddr(host)}, qpactor.EndpointHandler{}))
	}
	for _, i := range []int{0, 0, 1, 2, 2, 0, 2, 1} {
		require.NoError(t, clients[i].Send(rig.PeerOf(t, clients[i], server), []byte("hello")))
		assert.Equal(t, rig.PeerOf(t, server, clients[i]), testenv.Receive(t, senders))
	}
}
