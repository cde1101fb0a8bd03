package rdmatest_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmatest"
)

func TestDroppedDatagramsLeaveButNeverArrive(t *testing.T) {
	f := newFabric(t, rdmatest.Config{})
	arrived := make(chan byte, 16)
	to := rig.OpenEndpoint(t, f.Loop(), qpactor.EndpointConfig{}, qpactor.EndpointHandler{
		OnDatagram: func(_ *qpactor.Endpoint, d qpactor.Datagram) { arrived <- d.Data[0] },
	})
	from := rig.OpenEndpoint(t, f.Loop(), qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
	send := func(numbers ...byte) {
		for _, n := range numbers {
			require.NoError(t, from.Send(rig.PeerOf(t, from, to), []byte{n}))
		}
		require.NoError(t, from.Flush(testenv.Context(t)))
	}

	f.DropDatagrams(func(n int) bool { return n%3 != 1 })
	send(1, 2, 3, 4, 5)
	f.DropDatagrams(nil)
	send(6)
	for _, want := range []byte{1, 4, 6} {
		assert.Equal(t, want, testenv.Receive(t, arrived))
	}
	assert.Zero(t, from.Stats().Unsent)
}
