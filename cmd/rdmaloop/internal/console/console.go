// Package console prints for all of the rdmaloop commands: text for a person, JSON for a script,
// and a progress line on a terminal.
package console

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"time"
)

// RedrawInterval is how often the progress line should be drawn again.
const RedrawInterval = 100 * time.Millisecond

// eraseLine moves a terminal's cursor to the start of its line, and clears the line.
const eraseLine = "\r\x1b[K"

// Console is where a command writes. Only one goroutine at a time may use it.
type Console struct {
	Out, Err io.Writer
	// Terminal means that Err is a terminal. Progress is shown only there.
	Terminal bool
	// JSON means that Out is kept for JSON, so Printf prints nothing.
	JSON bool
}

// Standard returns the console of the process's standard output and standard error.
func Standard() Console {
	return Console{Out: os.Stdout, Err: os.Stderr, Terminal: isTerminal(os.Stderr)}
}

func isTerminal(f *os.File) bool {
	info, err := f.Stat()
	if err != nil {
		return false
	}
	return info.Mode()&os.ModeCharDevice != 0 && os.Getenv("TERM") != "dumb"
}

// Printf erases the progress line, and prints text for a person.
func (c Console) Printf(format string, args ...any) {
	c.EndProgress()
	if !c.JSON {
		fmt.Fprintf(c.Out, format, args...)
	}
}

// PrintReport prints a value as indented JSON.
func (c Console) PrintReport(report any) error {
	encoder := c.newEncoder()
	encoder.SetIndent("", "  ")
	return encoder.Encode(report)
}

// PrintEvent prints a value as one line of JSON.
func (c Console) PrintEvent(event any) error {
	return c.newEncoder().Encode(event)
}

func (c Console) newEncoder() *json.Encoder {
	encoder := json.NewEncoder(c.Out)
	encoder.SetEscapeHTML(false)
	return encoder
}

// Progress replaces the progress line.
func (c Console) Progress(label, detail string) {
	if c.Terminal {
		fmt.Fprintf(c.Err, "%s  %-16s %s", eraseLine, label, detail)
	}
}

// ProgressBar replaces the progress line with one that has a bar. A fraction of 1 fills the bar.
func (c Console) ProgressBar(label string, fraction float64, detail string) {
	const width = 20
	done := int(min(fraction, 1) * width)
	bar := strings.Repeat("#", done) + strings.Repeat(".", width-done)
	c.Progress(label, "["+bar+"] "+detail)
}

// ShowWaiting counts the seconds on the progress line until stop is called. The caller must not
// use the console in the meantime.
func (c Console) ShowWaiting(label string) (stop func()) {
	began := time.Now()
	done := make(chan struct{})
	var drawing sync.WaitGroup
	drawing.Go(func() {
		tick := time.Tick(RedrawInterval)
		for {
			select {
			case <-done:
				return
			case <-tick:
				c.Progress(label, fmt.Sprintf("waiting, %.1f s", time.Since(began).Seconds()))
			}
		}
	})
	return func() {
		close(done)
		drawing.Wait()
	}
}

// EndProgress erases the progress line.
func (c Console) EndProgress() {
	if c.Terminal {
		fmt.Fprint(c.Err, eraseLine)
	}
}
