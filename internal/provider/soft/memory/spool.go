//go:build linux

package memory

import (
	"math/bits"
	"sync"
)

const (
	smallestBlock = 128
	// keptBlock is the size of the largest block that an empty spool keeps.
	keptBlock = 1024
)

// blockPools[n] holds blocks of 1<<n bytes.
var blockPools [32]sync.Pool

// sizeClass returns the index of the pool with the smallest blocks that hold size bytes.
func sizeClass(size int) int { return bits.Len(uint(size - 1)) }

func newBlock(size int) *[]byte {
	class := sizeClass(size)
	if block, ok := blockPools[class].Get().(*[]byte); ok {
		return block
	}
	return new(make([]byte, 1<<class))
}

func recycle(block *[]byte) { blockPools[sizeClass(len(*block))].Put(block) }

// Spool is a queue of bytes that holds no large buffer while it is empty, so that an idle
// connection stays cheap. The zero value is empty. Its owner's lock guards it.
type Spool struct {
	block      *[]byte
	head, tail int
}

// Len returns the number of queued bytes.
func (s *Spool) Len() int { return s.tail - s.head }

// Bytes returns the queued bytes. They are valid until the spool next changes.
func (s *Spool) Bytes() []byte {
	if s.block == nil {
		return nil
	}
	return (*s.block)[s.head:s.tail]
}

// Add appends a copy of data.
func (s *Spool) Add(data []byte) {
	if len(data) > 0 {
		copy(s.Extend(len(data)), data)
	}
}

// Extend appends size bytes, and returns them for the caller to fill in.
func (s *Spool) Extend(size int) []byte {
	if s.block == nil || s.tail+size > len(*s.block) {
		s.makeRoom(size)
	}
	s.tail += size
	return (*s.block)[s.tail-size : s.tail]
}

// makeRoom moves the queued bytes to the front of a block that has room for extra more.
func (s *Spool) makeRoom(extra int) {
	old := s.block
	queued := s.Bytes()
	// Room for half as much again keeps the total of all copying linear.
	need := max(len(queued)+len(queued)/2+extra, smallestBlock)
	if old == nil || need > len(*old) {
		s.block = newBlock(need)
	}
	s.head = 0
	s.tail = copy(*s.block, queued)
	if old != nil && old != s.block {
		recycle(old)
	}
}

// Drop removes the first n bytes.
func (s *Spool) Drop(n int) {
	s.head += n
	if s.head < s.tail {
		return
	}
	s.head, s.tail = 0, 0
	if s.block != nil && len(*s.block) > keptBlock {
		recycle(s.block)
		s.block = nil
	}
}

// Clear removes all the bytes.
func (s *Spool) Clear() { s.Drop(s.Len()) }
