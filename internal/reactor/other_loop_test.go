package reactor

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

func TestACallbackThatWaitsForAnotherLoopLetsItsOwnGoOn(t *testing.T) {
	for name, otherWorkers := range map[string]int{"inline": 0, "pool": 1} {
		t.Run(name, func(t *testing.T) {
			other, r, keptTurn := newReactor(t, otherWorkers), newReactor(t, 1), make(chan bool, 1)
			onTheLoop(t, r, func(c *caller) {
				assert.NoError(t, other.MayWait())
				keptTurn <- c.hasTurn()
			})
			assert.False(t, testenv.Receive(t, keptTurn))
		})
	}
}
