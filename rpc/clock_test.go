package rpc

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestADelayIsNeverOverratedAndIsFoundDespiteDrift(t *testing.T) {
	const quickest = 10 * time.Microsecond
	for _, ppm := range []int64{-200, 0, 200} {
		dice, born := rand.New(rand.NewPCG(1, 2)), time.Unix(1e9, 0)
		clock := clientClock{epoch: born.Add(time.Millisecond), measured: born.Add(time.Millisecond)}
		send := func(at, delay time.Duration) time.Duration {
			return clock.delayOf(at+time.Duration(at.Milliseconds()*ppm), born.Add(at+delay))
		}
		for at := time.Second; at < 24*time.Hour; at += 10 * time.Second {
			require.LessOrEqual(t, send(at, quickest), quickest)
			delay := time.Duration(dice.Int64N(int64(5 * time.Second)))
			found := send(at+time.Second, delay)
			require.LessOrEqual(t, found, delay)
			require.Greater(t, found, delay-10*time.Millisecond)
		}
	}
}

func TestARequestThatTellsNoTimeMakesTheServerForgetTheClock(t *testing.T) {
	born := time.Unix(1e9, 0)
	clock := clientClock{epoch: born, measured: born}
	assert.Greater(t, clock.delayOf(time.Second, born.Add(time.Minute)), 58*time.Second)
	assert.Zero(t, clock.delayOf(0, born.Add(time.Minute)))
	assert.Zero(t, clock.delayOf(2*time.Second, born.Add(time.Minute)))
}
