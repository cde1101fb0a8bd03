// Package prefetch asks the CPU for memory ahead of its use. A lock waits for
// every load and store before it, so without this an actor's cache misses come one after another.
package prefetch

import "unsafe"

const lineSize = 64

// Span is some memory that is worth fetching together. The zero value is none.
type Span struct {
	start unsafe.Pointer
	lines uintptr
}

// Of returns the first size bytes of *p. It does not read them.
func Of[T any](p *T, size uintptr) Span {
	start := unsafe.Pointer(p)
	return Span{start, (uintptr(start)%lineSize + size + lineSize - 1) / lineSize}
}

// Fetch starts loading the span. It never faults, and is no access as far as other goroutines go.
func (s Span) Fetch() {
	if s.start != nil {
		fetch(s.start, s.lines)
	}
}
