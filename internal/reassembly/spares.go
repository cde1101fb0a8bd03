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
	// trimEvery is the period of trim. An unused spare is unmapped after one to two such periods.
	trimEvery = 10 * time.Second
	// mostSpares limits the number of spares, so that the search for one stays short.
	mostSpares = 256
)

// mapping is address space for one large message at a time. The payload starts at the second page,
// and the buffer's headroom is the end of the first.
type mapping struct {
	mem []byte
	buf *bufpool.Buffer
	// stale means that the mapping has been a spare since the last trim, so the next one unmaps it.
	stale bool
}

// mappedSize returns the size of a mapping for payload bytes. It rounds the payload up by less than
// a quarter, so that messages of similar sizes can use each other's spares.
func mappedSize(payload int) int {
	// Keeping three significant bits leaves four sizes between one power of two and the next.
	const significantBits = 3
	step := 1 << (bits.Len(uint(payload-1)) - significantBits)
	rounded := (payload + step - 1) &^ (step - 1)
	return os.Getpagesize() + rounded
}

// use makes mem the mapping's memory, and gives the buffer all of it.
func (m *mapping) use(mem []byte) {
	m.mem = mem
	m.buf.Mem = mem[os.Getpagesize()-bufpool.Headroom:]
}

func (m *mapping) resize(payload int) error {
	mem, err := sys.Remap(m.mem, mappedSize(payload))
	if err != nil {
		return err
	}
	m.use(mem)
	return nil
}

// cutTo shortens the buffer to a payload of size bytes, so that nothing touches the pages beyond.
func (m *mapping) cutTo(size int) { m.buf.Mem = m.buf.Mem[:bufpool.Headroom+size] }

func (m *mapping) unmap() {
	_ = sys.Unmap(m.mem) // This can fail only for memory that is not mapped.
}

// spares keeps used mappings for later messages, whose pages then need not be faulted in again. It
// has a lock because any goroutine may put a message's buffer back.
type spares struct {
	mu sync.Mutex
	// free holds the spares, the oldest first, and bytes is the sum of their sizes.
	free  []*mapping
	bytes int64
	// trimmer is the timer for the next trim, or nil if there is to be none.
	trimmer *time.Timer
}

// get returns a mapping for payload bytes, which becomes a spare when its buffer is put back. limit
// is the budget's limit, and unused is the part of it that is not set aside.
//
// Spares never hold more than half of the limit. Before get maps new memory, it unmaps spares until
// they take at most unused bytes, or an eighth of the limit if that is more.
func (s *spares) get(payload int, limit, unused int64) (*mapping, error) {
	size := mappedSize(payload)
	if m := s.take(size); m != nil {
		m.use(m.mem)
		return m, nil
	}
	s.dropWhile(func(*mapping) bool { return s.bytes > max(unused, limit/8) })
	mem, err := sys.Reserve(size)
	if err != nil {
		return nil, err
	}
	m := new(mapping)
	m.buf = bufpool.Adopt(nil, func(*bufpool.Buffer) { s.put(m, limit/2) })
	m.use(mem)
	return m, nil
}

// take removes and returns the newest spare of exactly that size, or nil if there is none.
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

// put adds a spare, and then drops the oldest ones while there are too many or they are too large.
func (s *spares) put(m *mapping, mostBytes int64) {
	s.mu.Lock()
	m.stale = false
	s.free = append(s.free, m)
	s.bytes += int64(len(m.mem))
	if s.trimmer == nil {
		s.trimmer = time.AfterFunc(trimEvery, s.trim)
	}
	excess := len(s.free) - mostSpares
	s.mu.Unlock()
	s.dropWhile(func(*mapping) bool {
		tooMany := excess > 0
		excess--
		return tooMany || s.bytes > mostBytes
	})
}

// trim unmaps the spares that have gone unused since its last call. Its timer runs until no spare
// is left, so it also cleans up after a loop that has ended.
func (s *spares) trim() {
	s.dropWhile(func(m *mapping) bool { return m.stale })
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

// dropWhile unmaps the oldest spare for as long as unwanted says so. It calls unwanted with the
// lock held.
func (s *spares) dropWhile(unwanted func(oldest *mapping) bool) {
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
