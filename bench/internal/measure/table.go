package measure

import (
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
)

// TableHeader starts a Markdown table whose lines come from [Outcome.TableLine].
const TableHeader = "| Row | Case | rdmaloop | Baseline | Ratio |\n|---|---|---|---|---|\n"

// PrintTable writes the rows as a Markdown table.
func (r Results) PrintTable(w io.Writer, rows []Row) {
	fmt.Fprint(w, TableHeader)
	for _, row := range rows {
		if outcome, ok := r.outcome(row); ok {
			fmt.Fprint(w, outcome.TableLine())
		} else {
			fmt.Fprintf(w, "| `%s` | %s | | | **failed** |\n", row.Name, row.Case)
		}
	}
}

// TableLine returns the outcome as a line of a Markdown table.
func (o Outcome) TableLine() string {
	shown := append([]Metric{o.Metric}, o.Beside...)
	baselines := o.Label + ": " + o.Baseline.Text(shown...)
	if o.Slower != nil {
		baselines += "; " + o.SlowerLabel + ": " + o.Slower.Text(shown...)
	}
	return fmt.Sprintf("| `%s` | %s | %s | %s | %s |\n",
		o.Name, o.Case, o.Ours.Text(shown...), baselines, RatioText(o.Ratio, o.Least, o.Greatest))
}

// RatioText returns a ratio in bold, followed by its range unless all rounds agreed.
func RatioText(ratio, least, greatest float64) string {
	if least == greatest {
		return fmt.Sprintf("**%.2f**", ratio)
	}
	return fmt.Sprintf("**%.2f** (%.2f to %.2f)", ratio, least, greatest)
}

// String returns all of the sample's figures, with their units.
func (s Sample) String() string { return s.Text(slices.Sorted(maps.Keys(s))...) }

// Text returns the figures for those of the metrics that were measured, with their units.
func (s Sample) Text(metrics ...Metric) string {
	var parts []string
	for _, metric := range metrics {
		if value, measured := s[metric]; measured {
			parts = append(parts, figure(value)+" "+string(metric))
		}
	}
	return strings.Join(parts, ", ")
}

// figure keeps three significant digits, or every digit of a longer whole part.
func figure(value float64) string {
	const significant = 3
	if value == math.Trunc(value) || math.IsNaN(value) {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	wholeDigits := int(math.Floor(math.Log10(math.Abs(value)))) + 1
	return strconv.FormatFloat(value, 'f', max(0, significant-wholeDigits), 64)
}
