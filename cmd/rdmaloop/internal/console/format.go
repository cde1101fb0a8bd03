package console

import (
	"fmt"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// Duration formats d with three digits, as in "24.6 µs".
func Duration(d time.Duration) string {
	digits, unit := scale(float64(d)/float64(time.Microsecond), 1000, "µs", "ms", "s")
	return digits + " " + unit
}

// Bytes formats n with no trailing zeros after the point, as in "1.5 MiB".
func Bytes(n uint64) string {
	digits, unit := scale(float64(n), 1024, "B", "KiB", "MiB", "GiB", "TiB")
	if strings.Contains(digits, ".") {
		digits = strings.TrimRight(digits, "0")
		digits = strings.TrimSuffix(digits, ".")
	}
	return digits + " " + unit
}

// BitRate formats a rate in bits per second, as in "8.00 Gbit/s".
func BitRate(bytesPerSecond float64) string {
	digits, unit := scale(8*bytesPerSecond, 1000, "bit/s", "kbit/s", "Mbit/s", "Gbit/s")
	return digits + " " + unit
}

// scale gives value to three digits, in the largest unit that it reaches. The value comes in the
// first of the units, and each unit is factor times the one before it.
func scale(value, factor float64, units ...string) (digits, unit string) {
	for len(units) > 1 && value >= factor {
		value /= factor
		units = units[1:]
	}
	// The bounds are the values that round up to 10.0 and to 100.
	decimals := 0
	if value < 9.995 {
		decimals = 2
	} else if value < 99.95 {
		decimals = 1
	}
	return fmt.Sprintf("%.*f", decimals, value), units[0]
}

// Wrap breaks text into lines of 80 columns. It assumes that the caller has already printed indent
// columns of the first line, and indents the later lines to match.
func Wrap(text string, indent int) string {
	const width = 80
	var out strings.Builder
	column := indent
	for i, word := range strings.Fields(text) {
		switch {
		case i == 0:
		case column+len(word) >= width:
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

// Provider says which provider p is, and why it was chosen.
func Provider(p *verbs.Provider) string {
	return fmt.Sprintf("%s, because %s", p.Name(), p.Reason())
}

// Cause returns the text of one of the library's errors without the advice that follows its
// semicolon. It is for a caller that has better advice to give.
func Cause(err error) string {
	cause, _, _ := strings.Cut(err.Error(), "; ")
	return cause
}
