package rpc_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/rpc"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestAClientNamesTheCarrierOfEachConnection(t *testing.T) {
	testenv.EachCarrier(t, func(t *testing.T) {
		client, _, _ := pair(t, rpc.ServerConfig{})
		awaitCarriers := func(conns int) {
			want := slices.Repeat([]verbs.Carrier{testenv.Carrier()}, conns)
			testenv.Eventually(t, func() bool { return slices.Equal(want, client.Carriers()) })
		}
		awaitCarriers(1)
		withBulkConn(t, client)
		awaitCarriers(2)
		require.NoError(t, client.Close())
		assert.Empty(t, client.Carriers())
	})
}
