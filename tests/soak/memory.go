package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
)

// gauges are the measurements that must stay flat. One counts as having grown if it gains more than
// a fifth of its value plus its slack.
var gauges = [...]struct {
	name, unit string
	slack      int64
}{
	{name: "heap", unit: " KiB", slack: 1 << 10},
	{name: "RSS", unit: " KiB", slack: 8 << 10},
	{name: "registered", unit: " KiB", slack: 4 << 10},
	{name: "descriptors", slack: 32},
	{name: "goroutines", slack: 32},
}

// sample has a value for each of the gauges, in their order.
type sample [len(gauges)]int64

func (m sample) String() string {
	var parts []string
	for i, g := range gauges {
		parts = append(parts, fmt.Sprintf("%s %d%s", g.name, m[i], g.unit))
	}
	return strings.Join(parts, ", ")
}

func (s *soak) sample() sample {
	runtime.GC()
	var heap runtime.MemStats
	runtime.ReadMemStats(&heap)
	var registered, size, resident int64
	for _, l := range s.loops {
		registered += l.Stats().RegisteredBytes
	}
	pages, readErr := os.ReadFile("/proc/self/statm")
	_, scanErr := fmt.Sscan(string(pages), &size, &resident)
	descriptors, listErr := os.ReadDir("/proc/self/fd")
	if err := errors.Join(readErr, scanErr, listErr); err != nil {
		s.fail(fmt.Errorf("measure memory: %w", err))
	}
	const kib = 1 << 10
	return sample{
		int64(heap.HeapAlloc) / kib,
		resident * int64(os.Getpagesize()) / kib,
		registered / kib,
		int64(len(descriptors)),
		int64(runtime.NumGoroutine()),
	}
}

// fewestSamples is how many it takes to judge. In a shorter run the pools are still filling.
const fewestSamples = 150

// checkFlat compares the median of the run's second quarter with that of its last.
func checkFlat(samples []sample, out io.Writer) (err error) {
	quarter := len(samples) / 4
	if quarter == 0 {
		fmt.Fprintln(out, "the run was too short to measure memory")
		return nil
	}
	early := median(samples[quarter : 2*quarter])
	late := median(samples[len(samples)-quarter:])
	fmt.Fprintf(out, "second quarter: %v\nlast quarter:   %v\n", early, late)
	if len(samples) < fewestSamples {
		fmt.Fprintln(out, "the run was too short to judge whether memory is flat")
		return nil
	}
	for i, g := range gauges {
		if late[i] > early[i]+early[i]/5+g.slack {
			err = errors.Join(err, fmt.Errorf("%s grew from %d to %d%s", g.name, early[i], late[i], g.unit))
		}
	}
	if err == nil {
		fmt.Fprintln(out, "memory is flat")
	}
	return err
}

func median(samples []sample) (middle sample) {
	values := make([]int64, len(samples))
	for gauge := range middle {
		for i := range samples {
			values[i] = samples[i][gauge]
		}
		slices.Sort(values)
		middle[gauge] = values[len(values)/2]
	}
	return middle
}
