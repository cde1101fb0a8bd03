package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// conditions is the first line of a device's file. The other lines are the benchmark's JSON output.
type conditions struct {
	Machine string
	Flags   string
	// Steal is the time that a hypervisor took from the machine, in percent.
	Steal float64
}

// report is all that was measured on one device. Each row is in either compared or others.
type report struct {
	device
	conditions
	compared []comparison
	others   []measure.Outcome
}

// comparison is a headline with its figures.
type comparison struct {
	headline
	measure.Outcome
}

// speed returns how many times as fast as the baseline rdmaloop was, and the range of the rounds.
func (c comparison) speed() (median, least, greatest float64) {
	if c.Metric == measure.Rate || c.Metric == measure.Bandwidth {
		return c.Ratio, c.Least, c.Greatest
	}
	// Every other headline is a time.
	return 1 / c.Ratio, 1 / c.Greatest, 1 / c.Least
}

func readReport(path string, d device) (report, error) {
	file, err := os.Open(path)
	if err != nil {
		return report{}, err
	}
	defer file.Close()
	r, err := parseReport(file, d)
	if err != nil {
		return report{}, fmt.Errorf("%s: %w", path, err)
	}
	return r, nil
}

func parseReport(in io.Reader, d device) (report, error) {
	r := report{device: d}
	lines := json.NewDecoder(in)
	if err := lines.Decode(&r.conditions); err != nil {
		return report{}, err
	}
	if r.Machine == "" {
		return report{}, errors.New("the first line does not name the machine")
	}
	for lines.More() {
		var row measure.Outcome
		if err := lines.Decode(&row); err != nil {
			return report{}, err
		}
		r.others = append(r.others, row)
	}
	for _, h := range d.headlines {
		index := slices.IndexFunc(r.others, func(row measure.Outcome) bool {
			return row.Part == h.part && row.Name == h.row
		})
		if index < 0 {
			return report{}, fmt.Errorf("row %q of part %s is missing", h.row, h.part)
		}
		// The chart's scale is logarithmic.
		if r.others[index].Least <= 0 {
			return report{}, fmt.Errorf("row %q has a ratio that is not positive", h.row)
		}
		r.compared = append(r.compared, comparison{headline: h, Outcome: r.others[index]})
		r.others = slices.Delete(r.others, index, index+1)
	}
	return r, nil
}
