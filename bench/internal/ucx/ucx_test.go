package ucx

import (
	"bufio"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func followText(text string, length time.Duration) (figures, error) {
	var used time.Duration
	return follow(bufio.NewScanner(strings.NewReader(text)), length, func() (time.Duration, error) {
		used += 2 * time.Second
		return used, nil
	})
}

func TestTheFirstReportIsTheWarmUp(t *testing.T) {
	seen, err := followText(`|    Stage     | # iterations | 50.0%ile | average | overall |  average |  overall |
[thread 0]               100    900.000 10000.000 10000.000        0.01       0.01
[thread 0]              1100     60.000  1000.000  1818.182        0.06       0.03
[thread 0]              5100     50.000   250.000   588.235        0.24       0.10
`, 2*time.Second)
	require.NoError(t, err)
	assert.Equal(t, figures{percentile: 50, mean: 400, cpu: 800}, seen)
}

func TestAnEarlyEndQuotesTheTool(t *testing.T) {
	_, err := followText("UCX ERROR no usable transports\n", time.Second)
	assert.ErrorContains(t, err, "no usable transports")
}
