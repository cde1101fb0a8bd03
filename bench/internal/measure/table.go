package measure

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// outcome is what became of a row.
type outcome struct {
	Name string `json:"name"`
	Part string `json:"part"`
	// Ratio is the median of the rounds' ratios of Metric, and Least and Greatest are their extremes.
	Ratio    float64 `json:"ratio"`
	Least    float64 `json:"least"`
	Greatest float64 `json:"greatest"`
	Metric   Metric  `json:"metric"`
	// Ours and Baseline hold the median of each metric.
	Ours     Sample `json:"ours"`
	Baseline Sample `json:"baseline"`
}

// outcome reports false if a side of the row has failed.
func (r Results) outcome(row Row) (outcome, bool) {
	if r[row.Ours] == nil || r[row.Baseline] == nil {
		return outcome{}, false
	}
	ratios := r.values(row.Ours, row.Metric)
	for round, theirs := range r.values(row.Baseline, row.Metric) {
		ratios[round] /= theirs
	}
	return outcome{
		Name: row.Name, Ratio: median(ratios), Least: slices.Min(ratios), Greatest: slices.Max(ratios),
		Metric: row.Metric, Ours: r.medians(row.Ours), Baseline: r.medians(row.Baseline),
	}, true
}

// PrintJSON writes one object a line. It leaves out the rows that failed.
func (r Results) PrintJSON(w io.Writer, part string, rows []Row) error {
	lines := json.NewEncoder(w)
	for _, row := range rows {
		o, ok := r.outcome(row)
		if !ok {
			continue
		}
		o.Part = part
		if err := lines.Encode(o); err != nil {
			return fmt.Errorf("row %s: %w", row.Name, err)
		}
	}
	return nil
}

// PrintTable writes the rows as a Markdown table.
func (r Results) PrintTable(w io.Writer, rows []Row) {
	fmt.Fprint(w, "| Row | Case | rdmaloop | Baseline | Ratio |\n|---|---|---|---|---|\n")
	for _, row := range rows {
		o, ok := r.outcome(row)
		if !ok {
			fmt.Fprintf(w, "| `%s` | %s | | | **failed** |\n", row.Name, row.Case)
			continue
		}
		ratio := fmt.Sprintf("**%.2f**", o.Ratio)
		if o.Least != o.Greatest {
			ratio += fmt.Sprintf(" (%.2f to %.2f)", o.Least, o.Greatest)
		}
		shown := append([]Metric{row.Metric}, row.Beside...)
		fmt.Fprintf(w, "| `%s` | %s | %s | %s: %s | %s |\n", row.Name, row.Case, o.Ours.text(shown), row.Baseline.Label, o.Baseline.text(shown), ratio)
	}
}

func (r Results) values(side *Side, metric Metric) []float64 {
	var values []float64
	for _, sample := range r[side] {
		values = append(values, sample[metric])
	}
	return values
}

func (r Results) medians(side *Side) Sample {
	medians := Sample{}
	for metric := range r[side][0] {
		medians[metric] = median(r.values(side, metric))
	}
	return medians
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// figure keeps three significant digits, and every digit of a larger whole part.
func figure(value float64) string {
	if value == math.Trunc(value) || math.IsNaN(value) {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'f', max(0, 2-int(math.Floor(math.Log10(math.Abs(value))))), 64)
}

func (s Sample) String() string { return s.text(slices.Sorted(maps.Keys(s))) }

// text gives those of metrics that were measured.
func (s Sample) text(metrics []Metric) string {
	var parts []string
	for _, metric := range metrics {
		if value, measured := s[metric]; measured {
			parts = append(parts, figure(value)+" "+string(metric))
		}
	}
	return strings.Join(parts, ", ")
}
