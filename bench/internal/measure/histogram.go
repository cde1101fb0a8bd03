package measure

import (
	"math/bits"
	"time"
)

// precision is how many bits a [Histogram] keeps of a time, after the highest one that is set.
const precision = 9

// Histogram counts times, each to within 0.2 %. It has a fixed size, so that even millions of round
// trips a second neither allocate nor fill the cache. The zero value is empty.
type Histogram struct {
	buckets [(64 - precision) << precision]uint32
	count   int
}

// Add counts a time, which must not be negative.
func (h *Histogram) Add(d time.Duration) {
	dropped := max(bits.Len64(uint64(d))-1-precision, 0)
	h.buckets[dropped<<precision+int(d>>dropped)]++
	h.count++
}

// Sample returns the median and the tail. It is empty if the histogram is.
func (h *Histogram) Sample() Sample {
	if h.count == 0 {
		return Sample{}
	}
	return Sample{
		Median: Micros(h.at(h.count / 2).Seconds()),
		Tail:   Micros(h.at(h.count * 999 / 1000).Seconds()),
	}
}

// at returns the time that would have that index if the times were sorted.
func (h *Histogram) at(index int) time.Duration {
	bucket := 0
	for index >= int(h.buckets[bucket]) {
		index -= int(h.buckets[bucket])
		bucket++
	}
	dropped := max(bucket>>precision-1, 0)
	return time.Duration(bucket-dropped<<precision) << dropped
}
