package ucx

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// figures are in microseconds for each iteration. cpu is that of both processes.
type figures struct{ percentile, mean, cpu float64 }

// ucx_perftest prints a report each second. It starts with the iterations so far, the percentile of
// the latest 2,048, and the mean since the last report.
var report = regexp.MustCompile(`^(?:\[thread 0\])?\s*(\d+)\s+([\d.]+)\s+([\d.]+)\s`)

// follow takes the first report as the warm-up, and sums up the reports of the given length after
// it. If length is 0, only the percentile is meaningful, and it is that of the first report.
func follow(lines *bufio.Scanner, length time.Duration, cpuTime func() (time.Duration, error)) (figures, error) {
	var (
		otherOutput bytes.Buffer
		reports     int
		// first and last are the iterations at the first and the latest report.
		first, last float64
		firstCPU    time.Duration
		micros      float64
	)
	for lines.Scan() {
		match := report.FindStringSubmatch(lines.Text())
		if match == nil {
			fmt.Fprintln(&otherOutput, lines.Text())
			continue
		}
		cpu, err := cpuTime()
		if err != nil {
			return figures{}, err
		}
		iterations := number(match[1])
		percentile := number(match[2])
		mean := number(match[3])
		if reports == 0 {
			first = iterations
			firstCPU = cpu
		} else {
			micros += mean * (iterations - last)
		}
		last = iterations
		if time.Duration(reports)*time.Second >= length {
			measured := last - first
			cpuMicros := measure.Micros((cpu - firstCPU).Seconds())
			return figures{percentile: percentile, mean: micros / measured, cpu: cpuMicros / measured}, nil
		}
		reports++
	}
	return figures{}, errors.Join(fmt.Errorf("ucx_perftest ended early: %.2000q", otherOutput.Bytes()), lines.Err())
}

func number(digits string) float64 {
	value, _ := strconv.ParseFloat(digits, 64) // The pattern has checked the digits.
	return value
}
