package qpactor_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestStatsNameTheCarrierEvenAfterTheEnd(t *testing.T) {
	testenv.EachCarrier(t, func(t *testing.T) {
		l := rig.NewLoop(t, loop.Config{})
		client, server := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
		want := testenv.Carrier()
		testenv.Eventually(t, func() bool { return client.Stats().Carrier == want && server.Stats().Carrier == want })

		require.NoError(t, l.Shutdown(testenv.Context(t)))
		assert.Equal(t, want, client.Stats().Carrier)
		assert.Equal(t, want, server.Stats().Carrier)
	})
}
