package main

import (
	"fmt"
	"io"
	"os"
	"strings"
	"time"
)

// console is where a command writes.
type console struct {
	out, err io.Writer
	// live means that err is a terminal, on which a line can be redrawn.
	live bool
}

func isTerminal(f *os.File) bool {
	info, err := f.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0 && os.Getenv("TERM") != "dumb"
}

const eraseLine = "\r\x1b[K"

// progress redraws the last line of a terminal. A negative fraction draws no bar.
func (con console) progress(label string, fraction float64, detail string) {
	if !con.live {
		return
	}
	const width = 20
	if fraction >= 0 {
		done := int(min(fraction, 1) * width)
		detail = "[" + strings.Repeat("#", done) + strings.Repeat(".", width-done) + "] " + detail
	}
	fmt.Fprintf(con.err, "%s  %-16s %s", eraseLine, label, detail)
}

func (con console) endProgress() {
	if con.live {
		fmt.Fprint(con.err, eraseLine)
	}
}

// short gives a duration to three digits.
func short(d time.Duration) string {
	value, unit := scaled(float64(d)/1e3, 1000, "µs", "ms", "s")
	return value + " " + unit
}

func bytesIn(n uint64) string {
	value, unit := scaled(float64(n), 1024, "B", "KiB", "MiB", "GiB", "TiB")
	if strings.Contains(value, ".") {
		value = strings.TrimSuffix(strings.TrimRight(value, "0"), ".")
	}
	return value + " " + unit
}

func bitRate(bytesPerSecond float64) string {
	value, unit := scaled(8*bytesPerSecond, 1000, "bit/s", "kbit/s", "Mbit/s", "Gbit/s")
	return value + " " + unit
}

func scaled(value, step float64, units ...string) (digits, unit string) {
	for len(units) > 1 && value >= step {
		value, units = value/step, units[1:]
	}
	decimals := 0
	if value < 9.995 {
		decimals = 2
	} else if value < 99.95 {
		decimals = 1
	}
	return fmt.Sprintf("%.*f", decimals, value), units[0]
}

// wrap breaks text into lines that fit 80 columns after indent, which it puts before all but the first.
func wrap(text string, indent int) string {
	var out strings.Builder
	column := indent
	for i, word := range strings.Fields(text) {
		switch {
		case i == 0:
		case column+len(word) >= 80:
			out.WriteString("\n" + strings.Repeat(" ", indent))
			column = indent
		default:
			out.WriteByte(' ')
			column++
		}
		out.WriteString(word)
		column += len(word)
	}
	return out.String()
}
