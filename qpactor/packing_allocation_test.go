//go:build !race

package qpactor_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestPacksInSteadyStateAllocateNothing(t *testing.T) {
	const burst = 100
	eachLoop(t, func(t *testing.T, l *loop.Loop) {
		echoed, echoes := make(chan struct{}, 1), 0
		c, _ := rig.Connect(t, l, qpactor.Config{}, qpactor.Handler{OnMessage: func(*qpactor.Conn, qpactor.Message) {
			echoes++
			if echoes%burst == 0 {
				echoed <- struct{}{}
			}
		}}, qpactor.Handler{OnMessage: rig.Echo})
		data := make([]byte, 64)
		exchange := func() {
			for range burst {
				if err := c.Send(data); err != nil {
					assert.NoError(t, err)
				}
			}
			<-echoed
		}
		// Pools take a few rounds to settle. One object for each pack would show in every round.
		testenv.Eventually(t, func() bool { return testing.AllocsPerRun(10, exchange) == 0 })
	})
}
