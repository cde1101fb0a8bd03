package ping

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestPercentilesAreByNearestRank(t *testing.T) {
	var times []time.Duration
	for i := range time.Duration(2000) {
		times = append(times, 2000-i)
	}
	assert.Equal(t, &Latency{64, 2000, 1, 1000, 1800, 1980, 1998, 2000}, summarize(64, times))
	assert.Equal(t, &Latency{64, 1, 7, 7, 7, 7, 7, 7}, summarize(64, []time.Duration{7}))
}
