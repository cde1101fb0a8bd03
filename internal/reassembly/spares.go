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
	// stale marks a spare that the next trim takes.
	stale bool
}

// mappedSize rounds a payload up by less than a quarter, so that messages of similar sizes can share spares.
func mappedSize(payload int) int {
	step := 1 << (bits.Len(uint(payload-1)) - 3)
	return os.Getpagesize() + (payload+step-1)&-step
}

func (m *mapping) use(mem []byte) { m.mem, m.buf.Mem = mem, mem[os.Getpagesize()-bufpool.Headroom:] }

func (m *mapping) resize(payload int) error {
	mem, err := sys.Remap(m.mem, mappedSize(payload))
	if err == nil {
		m.use(mem)
	}
	return err
}

// cutTo leaves the buffer only the bytes in use, so that nothing touches the rest.
func (m *mapping) cutTo(size int) { m.buf.Mem = m.buf.Mem[:bufpool.Headroom+size] }

// unmap can fail only for memory that is not mapped.
func (m *mapping) unmap() { _ = sys.Unmap(m.mem) }

// spares keeps used mappings, whose pages need not be faulted in again. Any goroutine may give one back.
type spares struct {
	mu sync.Mutex
	// free has the oldest first.
	free    []*mapping
	bytes   int64
	trimmer *time.Timer
}

// get returns a mapping for payload bytes. Spares stay below half of limit. Before
// it maps anything new they shrink to what is unused of the limit, or to an eighth of it.
func (s *spares) get(payload int, limit, unused int64) (*mapping, error) {
	size := mappedSize(payload)
	if m := s.take(size); m != nil {
		m.use(m.mem)
		return m, nil
	}
	s.drop(func(*mapping) bool { return s.bytes > max(unused, limit/8) })
	mem, err := sys.Reserve(size)
	if err != nil {
		return nil, err
	}
	m := new(mapping)
	m.buf = bufpool.Adopt(nil, func(*bufpool.Buffer) { s.put(m, limit/2) })
	m.use(mem)
	return m, nil
}

func (s *spares) take(size int) *mapping {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, m := range slices.Backward(s.free) {
		if len(m.mem) == size {
			s.free = slices.Delete(s.free, i, i+1)
			s.bytes -= int64(size)
			return m
		}
	}
	return nil
}

func (s *spares) put(m *mapping, most int64) {
	s.mu.Lock()
	m.stale, s.free = false, append(s.free, m)
	s.bytes += int64(len(m.mem))
	if s.trimmer == nil {
		s.trimmer = time.AfterFunc(trimEvery, s.trim)
	}
	excess := len(s.free) - mostSpares
	s.mu.Unlock()
	s.drop(func(*mapping) bool {
		excess--
		return excess >= 0 || s.bytes > most
	})
}

// trim also serves a loop that has ended: its timer runs until no spare is left.
func (s *spares) trim() {
	s.drop(func(m *mapping) bool { return m.stale })
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.free {
		m.stale = true
	}
	if len(s.free) > 0 {
		s.trimmer.Reset(trimEvery)
	} else {
		s.trimmer = nil
	}
}

// drop unmaps the oldest spare for as long as unwanted, which runs under the lock, says so.
func (s *spares) drop(unwanted func(oldest *mapping) bool) {
	var dropped []*mapping
	s.mu.Lock()
	for len(s.free) > 0 && unwanted(s.free[0]) {
		dropped = append(dropped, s.free[0])
		s.bytes -= int64(len(s.free[0].mem))
		s.free = slices.Delete(s.free, 0, 1)
	}
	s.mu.Unlock()
	for _, m := range dropped {
		m.unmap()
	}
}
