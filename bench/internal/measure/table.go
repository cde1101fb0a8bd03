package measure

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Target is a bound on a row's ratio. The zero value is none.
type Target struct {
	sign  string
	bound float64
}

// AtMost is met by bound and less.
func AtMost(bound float64) Target { return Target{"≤", bound} }

// AtLeast is met by bound and more.
func AtLeast(bound float64) Target { return Target{"≥", bound} }

// Under is met by less than bound.
func Under(bound float64) Target { return Target{"<", bound} }

func (t Target) String() string {
	if t.sign == "" {
		return ""
	}
	return fmt.Sprintf("%s %g", t.sign, t.bound)
}

// Verdict is "met", "missed", or empty if there is no target.
func (t Target) Verdict(value float64) string {
	switch {
	case t.sign == "":
		return ""
	case t.sign == "≤" && value <= t.bound, t.sign == "≥" && value >= t.bound, t.sign == "<" && value < t.bound:
		return "met"
	default:
		return "**missed**"
	}
}

// Outcome is what became of a row. Its JSON is a line of the benchmark's output.
type Outcome struct {
	Name string `json:"name"`
	// Ratio is the median of the rounds' ratios, and Least and Greatest are their extremes.
	Ratio    float64 `json:"ratio"`
	Least    float64 `json:"least"`
	Greatest float64 `json:"greatest"`
	// Metric is the one of which the ratio is taken.
	Metric Metric `json:"metric"`
	// Ours and Baseline hold the median of each metric.
	Ours         Sample `json:"ours"`
	Baseline     Sample `json:"baseline"`
	BaselineName string `json:"baseline_name"`
}

// outcome reports false if a side of the row has failed.
func (r Results) outcome(row Row) (Outcome, bool) {
	if len(row.Baselines) == 0 || slices.ContainsFunc(row.sides(), func(side *Side) bool { return r[side] == nil }) {
		return Outcome{}, false
	}
	best := r.bestBaseline(row)
	ratios := r.values(row.Ours, row.Metric)
	for round, theirs := range r.values(best, row.Metric) {
		ratios[round] /= theirs
	}
	return Outcome{
		Name: row.Name, Ratio: median(ratios), Least: slices.Min(ratios), Greatest: slices.Max(ratios), Metric: row.Metric,
		Ours: r.medians(row.Ours), Baseline: r.medians(best), BaselineName: best.Name,
	}, true
}

func (r Results) medians(side *Side) Sample {
	medians := Sample{}
	for metric := range r[side][0] {
		medians[metric] = median(r.values(side, metric))
	}
	return medians
}

// PrintJSON writes one object a line. It leaves out the rows that failed.
func (r Results) PrintJSON(w io.Writer, rows []Row) error {
	lines := json.NewEncoder(w)
	for _, row := range rows {
		if outcome, ok := r.outcome(row); ok {
			if err := lines.Encode(outcome); err != nil {
				return fmt.Errorf("row %s: %w", row.Name, err)
			}
		}
	}
	return nil
}

// Print writes the rows as a Markdown table.
func (r Results) Print(w io.Writer, rows []Row) {
	PrintHeader(w, "Row", "Case", "rdmaloop", "Baseline", "Ratio")
	for _, row := range rows {
		o, ok := r.outcome(row)
		if !ok {
			PrintLine(w, "`"+row.Name+"`", row.Measure, "", "", "**failed**")
			continue
		}
		ratio := fmt.Sprintf("%s (%s to %s)", figure(o.Ratio), figure(o.Least), figure(o.Greatest))
		PrintLine(w, "`"+row.Name+"`", row.Measure, r.cell(row.Ours, row), o.BaselineName+": "+r.cell(r.bestBaseline(row), row), ratio)
	}
}

func (r Results) cell(side *Side, row Row) string {
	var figures []string
	for _, metric := range append([]Metric{row.Metric}, row.Beside...) {
		if value := median(r.values(side, metric)); !math.IsNaN(value) {
			figures = append(figures, figure(value)+" "+string(metric))
		}
	}
	return strings.Join(figures, ", ")
}

// PrintHeader starts a Markdown table.
func PrintHeader(w io.Writer, titles ...string) {
	PrintLine(w, titles...)
	fmt.Fprintln(w, strings.Repeat("|---", len(titles))+"|")
}

// PrintLine adds a line to a Markdown table.
func PrintLine(w io.Writer, cells ...string) { fmt.Fprintf(w, "| %s |\n", strings.Join(cells, " | ")) }

func (r Results) values(side *Side, metric Metric) []float64 {
	var values []float64
	for _, sample := range r[side] {
		value, measured := sample[metric]
		if !measured {
			value = math.NaN() // which meets no target
		}
		values = append(values, value)
	}
	return values
}

func (r Results) bestBaseline(row Row) *Side {
	byMedian := func(a, b *Side) int {
		return cmp.Compare(median(r.values(a, row.Metric)), median(r.values(b, row.Metric)))
	}
	if row.HigherIsBetter {
		return slices.MaxFunc(row.Baselines, byMedian)
	}
	return slices.MinFunc(row.Baselines, byMedian)
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// figure keeps three significant digits, and every digit of a larger whole part.
func figure(value float64) string {
	if value == 0 || math.IsNaN(value) || math.IsInf(value, 0) {
		return fmt.Sprint(value)
	}
	return strconv.FormatFloat(value, 'f', max(0, 2-int(math.Floor(math.Log10(math.Abs(value))))), 64)
}

func (s Sample) String() string {
	var parts []string
	for _, metric := range slices.Sorted(maps.Keys(s)) {
		parts = append(parts, figure(s[metric])+" "+string(metric))
	}
	return strings.Join(parts, ", ")
}
