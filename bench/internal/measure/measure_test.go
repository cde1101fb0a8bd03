package measure_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

var errWrongEcho = errors.New("wrong echo")

// scripted yields values in turn, and then fails.
func scripted(name string, order *[]string, values ...float64) *measure.Side {
	return &measure.Side{Name: name, Label: name, Turn: func(context.Context, measure.Window) (measure.Sample, error) {
		*order = append(*order, name)
		if len(values) == 0 {
			return nil, errWrongEcho
		}
		sample := measure.Sample{"ns": values[0]}
		values = values[1:]
		return sample, nil
	}}
}

// outputs runs three rounds, and returns the table and the JSON.
func outputs(t *testing.T, rows ...measure.Row) (table, lines string, err error) {
	t.Helper()
	results, err := measure.Plan{Turns: 3, Progress: io.Discard}.Run(t.Context(), rows)
	var markdown, objects strings.Builder
	results.PrintTable(&markdown, rows)
	require.NoError(t, results.PrintJSON(&objects, "a", rows))
	return markdown.String(), objects.String(), err
}

func TestRatioIsTheMedianOfTheRoundsRatios(t *testing.T) {
	var order []string
	ours, theirs := scripted("ours", &order, 10, 40, 90), scripted("theirs", &order, 20, 10, 30)
	table, lines, err := outputs(t, measure.Row{Name: "time", Case: "An echo", Metric: "ns", Ours: ours, Baseline: theirs})
	require.NoError(t, err)
	assert.Equal(t, "ours theirs theirs ours ours theirs", strings.Join(order, " "))
	assert.Contains(t, table, "| `time` | An echo | 40 ns | theirs: 20 ns | **3.00** (0.50 to 4.00) |")
	assert.JSONEq(t, `{"name": "time", "part": "a", "case": "An echo", "label": "theirs",
		"ratio": 3, "least": 0.5, "greatest": 4,
		"metric": "ns", "ours": {"ns": 40}, "baseline": {"ns": 20}}`, lines)
}

func TestAFailedSideSpoilsOnlyItsRows(t *testing.T) {
	var order []string
	sound, broken := scripted("sound", &order, 1, 1, 1), scripted("broken", &order, 1)
	table, lines, err := outputs(t,
		measure.Row{Name: "spoilt", Metric: "ns", Ours: sound, Baseline: broken},
		measure.Row{Name: "spared", Metric: "ns", Ours: sound, Baseline: sound},
	)
	require.ErrorIs(t, err, errWrongEcho)
	assert.Regexp(t, `spoilt.*failed`, table)
	assert.Regexp(t, `spared.*1\.00`, table)
	assert.NotContains(t, lines, "spoilt")
	assert.Contains(t, lines, "spared")
}

func TestTheFasterOfTwoBaselinesCountsAndBothAreShown(t *testing.T) {
	var order []string
	ours := scripted("ours", &order, 5, 5, 5)
	fast := scripted("fast", &order, 10, 10, 50)
	slow := scripted("slow", &order, 20, 20, 20)
	table, _, err := outputs(t,
		measure.NewRow("", ours, fast, "ns").OrIfFaster(slow),
		measure.NewRow("", ours, slow, "ns").OrIfFaster(fast),
	)
	require.NoError(t, err)
	assert.Equal(t, 2, strings.Count(table, "| 5 ns | fast: 10 ns; slow: 20 ns | **0.50** (0.10 to 0.50) |"), table)
}

func TestAHistogramIsPreciseAtEveryScale(t *testing.T) {
	assert.Empty(t, new(measure.Histogram).Sample())
	for _, unit := range []time.Duration{1, 3, time.Microsecond, time.Millisecond, time.Hour} {
		h := new(measure.Histogram)
		for i := range 2000 {
			h.Add(time.Duration(i) * unit)
		}
		micros := measure.Micros(unit.Seconds())
		assert.InEpsilon(t, 1000*micros, h.Sample()[measure.Median], 0.002)
		assert.InEpsilon(t, 1998*micros, h.Sample()[measure.Tail], 0.002)
	}
}
