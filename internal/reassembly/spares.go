package reassembly

import (
	"math/bits"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// A spare that has lain unused for one to two times this long is unmapped.
	trimEvery = 10 * time.Second
	// mostSpares keeps the search for one short.
	mostSpares = 256
)

// mapping is address space for one large message at a time. Its payload starts at its second page.
type mapping struct {
	mem []byte
	buf *bufpool.Buffer
	// resident is how much of the payload has ever been touched.
	resident int
	// stale marks a spare that the next trim takes.
	stale bool
}

func (m *mapping) capacity() int { return len(m.mem) - os.Getpagesize() }

// cutTo leaves the buffer only the bytes in use, so that nothing touches the rest.
func (m *mapping) cutTo(size int) {
	m.resident = max(m.resident, size)
	m.buf.Mem = m.buf.Mem[:bufpool.Headroom+size]
}

// spares keeps used mappings, whose pages need not be faulted in again. Any goroutine may give one back.
type spares struct {
	mu              sync.Mutex
	free            []*mapping
	resident, limit int64
	trimmer         *time.Timer
}

// get returns a mapping for size bytes of which at most affordable are resident. The spares stay below limit.
func (s *spares) get(size int, affordable, limit int64) (*mapping, error) {
	capacity := 1 << bits.Len(uint(size-1))
	m := s.take(capacity, affordable, limit)
	if m == nil {
		mem, err := sys.Reserve(os.Getpagesize() + capacity)
		if err != nil {
			return nil, err
		}
		made := &mapping{mem: mem}
		made.buf = bufpool.Adopt(nil, func(*bufpool.Buffer) { s.put(made) })
		m = made
	}
	m.buf.Mem = m.mem[os.Getpagesize()-bufpool.Headroom:]
	return m, nil
}

func (s *spares) take(capacity int, affordable, limit int64) *mapping {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limit = limit
	for i, m := range slices.Backward(s.free) {
		if m.capacity() == capacity && int64(m.resident) <= affordable {
			s.free = slices.Delete(s.free, i, i+1)
			s.resident -= int64(m.resident)
			return m
		}
	}
	return nil
}

func (s *spares) put(m *mapping) {
	s.mu.Lock()
	keep := s.resident+int64(m.resident) <= s.limit && len(s.free) < mostSpares
	if keep {
		m.stale, s.free = false, append(s.free, m)
		s.resident += int64(m.resident)
		if s.trimmer == nil {
			s.trimmer = time.AfterFunc(trimEvery, s.trim)
		}
	}
	s.mu.Unlock()
	if !keep {
		m.unmap()
	}
}

// trim also serves a loop that has ended: its timer runs until no spare is left.
func (s *spares) trim() {
	var stale []*mapping
	s.mu.Lock()
	s.free = slices.DeleteFunc(s.free, func(m *mapping) bool {
		if m.stale = !m.stale; m.stale {
			return false
		}
		s.resident -= int64(m.resident)
		stale = append(stale, m)
		return true
	})
	if len(s.free) > 0 {
		s.trimmer.Reset(trimEvery)
	} else {
		s.trimmer = nil
	}
	s.mu.Unlock()
	for _, m := range stale {
		m.unmap()
	}
}

// unmap can fail only for memory that is not mapped.
func (m *mapping) unmap() { _ = sys.Unmap(m.mem) }
