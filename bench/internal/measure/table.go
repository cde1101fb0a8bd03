package measure

import (
	"cmp"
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

// Print writes the rows as a Markdown table.
func (r Results) Print(w io.Writer, rows []Row) {
	PrintHeader(w, "Row", "Measure", "Ours", "Baseline", "Ratio", "Spread", "Target", "Result")
	for _, row := range rows {
		if slices.ContainsFunc(row.sides(), func(side *Side) bool { return r[side] == nil }) {
			PrintLine(w, row.Name, row.Measure, "", "", "", "", row.Target.String(), "**failed**")
			continue
		}
		judged := r.values(row.Ours, row.Metric)
		ours, baseline, ratio := r.cell(row.Ours, row), "", ""
		if len(row.Baselines) > 0 {
			best := r.bestBaseline(row)
			theirs := r.values(best, row.Metric)
			for turn := range judged {
				judged[turn] /= theirs[turn]
			}
			baseline, ratio = best.Name+": "+r.cell(best, row), figure(median(judged))
		}
		spread := figure(slices.Min(judged)) + " to " + figure(slices.Max(judged))
		PrintLine(w, row.Name, row.Measure, ours, baseline, ratio, spread, row.Target.String(), row.Target.Verdict(median(judged)))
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
