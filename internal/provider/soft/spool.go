//go:build linux

package soft

import (
	"math/bits"
	"sync"
)

const (
	smallestBlock = 128
	// keptBlock is the largest block that an empty spool holds on to.
	keptBlock = 1024
)

// blocks[n] holds blocks of 1<<n bytes.
var blocks [32]sync.Pool

// spool is a queue of bytes that holds no large buffer while it is empty.
type spool struct {
	block      *[]byte
	head, tail int
}

func (s *spool) len() int { return s.tail - s.head }

// bytes is valid until the spool next changes.
func (s *spool) bytes() []byte {
	if s.block == nil {
		return nil
	}
	return (*s.block)[s.head:s.tail]
}

func (s *spool) add(data []byte) {
	if len(data) == 0 {
		return
	}
	if s.block == nil || s.tail+len(data) > len(*s.block) {
		s.makeRoom(len(data))
	}
	s.tail += copy((*s.block)[s.tail:], data)
}

func (s *spool) makeRoom(extra int) {
	// Room for half as much again keeps the copying linear.
	old, live := s.block, s.bytes()
	if need := max(len(live)+len(live)/2+extra, smallestBlock); old == nil || need > len(*old) {
		class := bits.Len(uint(need - 1))
		if s.block, _ = blocks[class].Get().(*[]byte); s.block == nil {
			s.block = new(make([]byte, 1<<class))
		}
	}
	s.head, s.tail = 0, copy(*s.block, live)
	if old != nil && old != s.block {
		recycle(old)
	}
}

// drop removes the first n bytes.
func (s *spool) drop(n int) {
	if s.head += n; s.head < s.tail {
		return
	}
	s.head, s.tail = 0, 0
	if s.block != nil && len(*s.block) > keptBlock {
		recycle(s.block)
		s.block = nil
	}
}

func (s *spool) clear() { s.drop(s.len()) }

func recycle(block *[]byte) { blocks[bits.Len(uint(len(*block)-1))].Put(block) }
