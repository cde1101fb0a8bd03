package main

import (
	"slices"
	"sync"
)

// block is a stored block. Its bytes never change once it is in the index.
type block struct {
	extent
	// refs counts the index's reference and those of the gets under way. When it reaches zero, the
	// block's space is free again.
	refs int
}

// store keeps blocks in one memory. Many handlers use it at the same time.
type store struct {
	memory *memory

	mu    sync.Mutex
	index map[key]*block
	// free lists the unused extents in the order of their offsets. No two of them touch.
	free []extent
}

func newStore(m *memory) *store {
	return &store{memory: m, index: map[key]*block{}, free: []extent{{offset: 0, length: len(m.bytes)}}}
}

// allocate returns a block in the first free extent that is large enough, or nil if none is. The
// caller must pass the block to replace or to release.
func (s *store) allocate(size int) *block {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.free, func(e extent) bool { return e.length >= size })
	if i < 0 {
		return nil
	}
	space := s.free[i]
	if space.length == size {
		s.free = slices.Delete(s.free, i, i+1)
	} else {
		s.free[i] = extent{offset: space.offset + size, length: space.length - size}
	}
	return &block{extent: extent{offset: space.offset, length: size}, refs: 1}
}

// replace puts b in the index, which takes over the caller's reference. It releases the block that
// had the key before.
func (s *store) replace(k key, b *block) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old := s.index[k]; old != nil {
		s.releaseLocked(old)
	}
	s.index[k] = b
}

// hold returns the blocks of all the keys, which the caller must release. If any key is missing, it
// holds none of them.
func (s *store) hold(keys []key) ([]*block, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var found []*block
	for _, k := range keys {
		b := s.index[k]
		if b == nil {
			return nil, errNotFound
		}
		found = append(found, b)
	}
	for _, b := range found {
		b.refs++
	}
	return found, nil
}

// release drops one reference to each block.
func (s *store) release(blocks ...*block) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range blocks {
		s.releaseLocked(b)
	}
}

func (s *store) releaseLocked(b *block) {
	b.refs--
	if b.refs > 0 {
		return
	}
	i, _ := slices.BinarySearchFunc(s.free, b.offset, func(e extent, offset int) int { return e.offset - offset })
	s.free = slices.Insert(s.free, i, b.extent)
	s.mergeWithNext(i)
	s.mergeWithNext(i - 1)
}

// mergeWithNext joins the free extents at i and i+1, if both exist and they touch.
func (s *store) mergeWithNext(i int) {
	if i < 0 || i+1 >= len(s.free) {
		return
	}
	if s.free[i].end() == s.free[i+1].offset {
		s.free[i].length += s.free[i+1].length
		s.free = slices.Delete(s.free, i+1, i+2)
	}
}
