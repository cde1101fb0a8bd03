// Package prefetch asks the CPU to load memory into its cache ahead of use.
//
// Taking a lock waits for every earlier load and store. Without prefetching, the cache misses of
// the actors in a pass would therefore come one after another instead of overlapping.
package prefetch

import "unsafe"

const cacheLineSize = 64

// Span is a run of cache lines that are fetched together. The zero value is empty.
type Span struct {
	start unsafe.Pointer
	lines uintptr
}

// Of returns the span that covers the first size bytes of *p. It does not read them.
func Of[T any](p *T, size uintptr) Span {
	start := unsafe.Pointer(p)
	offsetInLine := uintptr(start) % cacheLineSize
	return Span{start: start, lines: (offsetInLine + size + cacheLineSize - 1) / cacheLineSize}
}

// Fetch starts loading the span. It never faults, and it cannot race with other goroutines' use of
// the memory. It does nothing on CPUs other than amd64.
func (s Span) Fetch() {
	if s.start != nil {
		fetch(s.start, s.lines)
	}
}
