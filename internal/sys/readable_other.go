//go:build !linux

package sys

import "time"

// Readers finds nothing on this system.
type Readers struct{}

// Reset does nothing.
func (*Readers) Reset() {}

// Add does nothing.
func (*Readers) Add(int) {}

// Wait returns at once.
func (*Readers) Wait(time.Duration) {}

// Block returns at once.
func (*Readers) Block(time.Duration) {}

// Ready reports false.
func (*Readers) Ready(int) bool { return false }
