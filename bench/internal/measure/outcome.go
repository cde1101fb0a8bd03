package measure

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
)

// Outcome is what was measured for a row. It is the form of a line of JSON output.
type Outcome struct {
	Name string `json:"name"`
	Part string `json:"part"`
	Case string `json:"case"`
	// Label names the baseline.
	Label string `json:"label"`
	// Ratio is the median of the rounds' ratios of Metric, and Least and Greatest are their
	// extremes.
	Ratio    float64  `json:"ratio"`
	Least    float64  `json:"least"`
	Greatest float64  `json:"greatest"`
	Metric   Metric   `json:"metric"`
	Beside   []Metric `json:"beside,omitempty"`
	// Ours and Baseline hold the median of each metric.
	Ours     Sample `json:"ours"`
	Baseline Sample `json:"baseline"`
	// SlowerLabel and Slower describe the slower baseline of a row that has two.
	SlowerLabel string `json:"slower_label,omitempty"`
	Slower      Sample `json:"slower,omitempty"`
}

// Results holds each side's samples, in the order of the rounds.
type Results map[*Side][]Sample

// outcome reports false if a side of the row has failed.
func (r Results) outcome(row Row) (Outcome, bool) {
	if slices.ContainsFunc(row.sides(), func(side *Side) bool { return r[side] == nil }) {
		return Outcome{}, false
	}
	if row.Rival == nil {
		return r.compare(row), true
	}
	if r.medians(row.Rival)[row.Metric] < r.medians(row.Baseline)[row.Metric] {
		row.Baseline, row.Rival = row.Rival, row.Baseline
	}
	outcome := r.compare(row)
	outcome.SlowerLabel = row.Rival.Label
	outcome.Slower = r.medians(row.Rival)
	return outcome, true
}

// compare sets ours beside the row's Baseline.
func (r Results) compare(row Row) Outcome {
	ratios := r.values(row.Ours, row.Metric)
	for round, theirs := range r.values(row.Baseline, row.Metric) {
		ratios[round] /= theirs
	}
	return Outcome{
		Name:     row.Name,
		Case:     row.Case,
		Label:    row.Baseline.Label,
		Ratio:    median(ratios),
		Least:    slices.Min(ratios),
		Greatest: slices.Max(ratios),
		Metric:   row.Metric,
		Beside:   row.Beside,
		Ours:     r.medians(row.Ours),
		Baseline: r.medians(row.Baseline),
	}
}

// PrintJSON writes one [Outcome] a line. It leaves out the rows that failed.
func (r Results) PrintJSON(w io.Writer, part string, rows []Row) error {
	lines := json.NewEncoder(w)
	for _, row := range rows {
		outcome, ok := r.outcome(row)
		if !ok {
			continue
		}
		outcome.Part = part
		if err := lines.Encode(outcome); err != nil {
			return fmt.Errorf("row %s: %w", row.Name, err)
		}
	}
	return nil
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
