package rpc

import (
	"bytes"
	"crypto/subtle"
	"errors"
	"fmt"
	"math/bits"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	smallestStage = 4 << 10
	// stageLife is how long a stage that no call uses is at least kept. It is gone after twice that.
	stageLife = time.Second
)

// stage is registered memory that stands in for parts of one offer. Its key outlives
// the call, which is what makes it cheap, so it only ever holds offers to one server.
type stage struct {
	kind   stageKind
	region *qpactor.Region
	mem    []byte
	// before is what the server was given, if it may write. Its writes are told by what differs from that.
	before []byte
	used   int
}

// stageKind is what makes a stage fit for another call.
type stageKind struct {
	memory qpactor.Memory
	size   int
	rights qpactor.Rights
}

// fill copies a part in at offset, which is behind all earlier ones, and returns its descriptor.
func (s *stage) fill(offset int, part []byte) qpactor.Remote {
	s.used = offset + copy(s.mem[offset:], part)
	if s.before != nil {
		// Not from part, which another call's server may be changing.
		copy(s.before[offset:], s.mem[offset:s.used])
	}
	remote, _ := s.region.Remote().Slice(uint64(offset), uint64(len(part))) // The copy has shown that it is in bounds.
	return remote
}

// copyChanges stores into part just the bytes that the server has changed. The rest may be
// read-only, or in use by others, or have been written meanwhile for another call.
func (s *stage) copyChanges(part []byte, offset int) (err error) {
	now, changes := s.mem[offset:][:len(part)], s.before[offset:][:len(part)]
	if bytes.Equal(now, changes) {
		return nil
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("%w: the server wrote to an offer whose memory cannot be written; set Request.OfferRights to AllowRead (%v)", os.ErrPermission, fault)
		}
	}()
	subtle.XORBytes(changes, changes, now)
	for start := 0; start < len(changes); {
		if changes[start] == 0 {
			start++
			continue
		}
		length := bytes.IndexByte(changes[start:], 0)
		if length < 0 {
			length = len(changes) - start
		}
		start += copy(part[start:], now[start:start+length])
	}
	return nil
}

// staging is the stages that a session keeps between calls.
type staging struct {
	mu sync.Mutex
	// fresh has those that came back since the last sweep, and stale those that the next one closes.
	fresh, stale map[stageKind][]*stage
	sweeper      *time.Timer
	closed       bool
}

// get returns a stage of zeros with room for size bytes.
func (p *staging) get(memory qpactor.Memory, size int, rights qpactor.Rights) (*stage, error) {
	kind := stageKind{memory, 1 << bits.Len(uint(max(size, smallestStage)-1)), rights}
	if s := p.reuse(kind); s != nil {
		return s, nil
	}
	region, err := memory.Expose(kind.size, rights)
	if errors.Is(err, syscall.ENOMEM) {
		p.empty()
		region, err = memory.Expose(kind.size, rights)
	}
	if err != nil {
		return nil, err
	}
	s := &stage{kind: kind, region: region, mem: region.Bytes()}
	if rights&qpactor.AllowWrite != 0 {
		s.before = make([]byte, kind.size)
	}
	return s, nil
}

func (p *staging) reuse(kind stageKind) *stage {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, idle := range [...]map[stageKind][]*stage{p.fresh, p.stale} {
		if last := len(idle[kind]) - 1; last >= 0 {
			s := idle[kind][last]
			idle[kind] = slices.Delete(idle[kind], last, last+1)
			borrowers.Add(-1)
			return s
		}
	}
	return nil
}

func (p *staging) put(s *stage) {
	clear(s.mem[:s.used])
	s.used = 0
	if !p.keep(s) {
		s.close()
	}
}

func (p *staging) keep(s *stage) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return false
	}
	if p.fresh == nil {
		p.fresh = map[stageKind][]*stage{}
	}
	p.fresh[s.kind] = append(p.fresh[s.kind], s)
	borrowers.Add(1)
	if p.sweeper == nil {
		p.sweeper = time.AfterFunc(stageLife, p.sweep)
	}
	return true
}

// sweep closes the stages that no call has used since the last sweep.
func (p *staging) sweep() {
	p.mu.Lock()
	unused := p.stale
	p.fresh, p.stale = nil, p.fresh
	if p.sweeper != nil {
		p.sweeper.Stop()
		p.sweeper = nil
	}
	if p.stale != nil {
		p.sweeper = time.AfterFunc(stageLife, p.sweep)
	}
	p.mu.Unlock()
	for _, stages := range unused {
		for _, s := range stages {
			s.close()
			borrowers.Add(-1)
		}
	}
}

// empty closes all the stages that are not in use.
func (p *staging) empty() {
	p.sweep()
	p.sweep()
}

// close is for the end of the session. Stages that are in use are closed as they come back.
func (p *staging) close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.empty()
}

func (s *stage) close() {
	_ = s.region.Close() // It holds nothing of the caller's, and the loop's end tries again.
}
