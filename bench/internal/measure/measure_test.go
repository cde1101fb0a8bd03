package measure_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

var errWrongEcho = errors.New("wrong echo")

// scripted yields values in turn, and then fails.
func scripted(name string, order *[]string, values ...float64) *measure.Side {
	return &measure.Side{Name: name, Turn: func(context.Context, measure.Window) (measure.Sample, error) {
		*order = append(*order, name)
		if len(values) == 0 {
			return nil, errWrongEcho
		}
		sample := measure.Sample{"ns": values[0]}
		values = values[1:]
		return sample, nil
	}}
}

func table(t *testing.T, rows ...measure.Row) (string, error) {
	t.Helper()
	results, err := measure.Plan{Turns: 3, Progress: io.Discard}.Run(t.Context(), rows)
	var text strings.Builder
	results.Print(&text, rows)
	return text.String(), err
}

func TestRatioIsTheMedianOfRoundsAgainstTheBetterBaseline(t *testing.T) {
	var order []string
	ours := scripted("ours", &order, 10, 40, 90)
	rivals := []*measure.Side{scripted("low", &order, 20, 10, 30), scripted("high", &order, 100, 100, 100)}
	text, err := table(t,
		measure.Row{Name: "time", Metric: "ns", Ours: ours, Baselines: rivals, Target: measure.AtMost(2.5)},
		measure.Row{Name: "rate", Metric: "ns", Ours: ours, Baselines: rivals, Target: measure.AtLeast(0.4), HigherIsBetter: true},
	)
	require.NoError(t, err)
	assert.Equal(t, "ours low high high low ours ours low high", strings.Join(order, " "))
	assert.Contains(t, text, "| `time` |  | 40.0 ns | low: 20.0 ns | 3.00 (0.500 to 4.00) |")
	assert.Contains(t, text, "| `rate` |  | 40.0 ns | high: 100 ns | 0.400 (0.100 to 0.900) |")
}

func TestAFailedSideSpoilsOnlyItsRows(t *testing.T) {
	var order []string
	sound, broken := scripted("sound", &order, 1, 1, 1), scripted("broken", &order, 1)
	text, err := table(t,
		measure.Row{Name: "both", Metric: "ns", Ours: sound, Baselines: []*measure.Side{broken}, Target: measure.AtMost(2)},
		measure.Row{Name: "one", Metric: "ns", Ours: sound, Baselines: []*measure.Side{sound}},
	)
	require.ErrorIs(t, err, errWrongEcho)
	assert.Regexp(t, `both.*failed`, text)
	assert.Regexp(t, `one.*1.00`, text)
}
