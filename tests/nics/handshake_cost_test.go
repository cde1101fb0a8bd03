//go:build cgo && linux

package nics

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestAHandshakeMovesEachQPThreeTimesAndSharesItsLookAtThePort(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		const dials = 20
		l := openLoop(t, loop.Config{})
		ln, _ := serveEcho(t, l, qpactor.Config{})
		must(dialEcho(t, l, ln, qpactor.Config{}))
		before, began := observe(), time.Now()
		for range dials {
			must(dialEcho(t, l, ln, qpactor.Config{}))
		}
		after := observe()
		assert.Equal(t, dials*2*3, after.qpChanges-before.qpChanges)
		assert.LessOrEqual(t, after.portQueries-before.portQueries, 1+int(time.Since(began)/(20*time.Millisecond)))
		assert.Zero(t, after.unshieldedCalls)
	}, irdmaRoCE)
}

// A dialler's QP starts with the rights of the one before it.
func TestADiallersQPEndsUpWithItsOwnRights(t *testing.T) {
	on(t, func(t *testing.T, _ nic) {
		l := openLoop(t, loop.Config{})
		ln, _ := serveEcho(t, l, qpactor.Config{})
		const all = verbs.AccessRemoteWrite | verbs.AccessRemoteRead | verbs.AccessRemoteAtomic
		for _, serves := range []bool{true, false, false, true, true} {
			config, want := qpactor.Config{}, all
			if !serves {
				config.ReadDepth, want = -1, verbs.AccessRemoteWrite
			}
			require.Equal(t, want, must(must(dialEcho(t, l, ln, config)).QP().Query()).Access)
		}
	}, irdmaRoCE, mlx5IB)
}
