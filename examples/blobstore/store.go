package main

import (
	"context"
	"encoding/binary"
	"slices"
	"sync"

	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// block never changes once it is stored. Its space is free when the index and every get have let go of it.
type block struct {
	extent
	holders int
}

type store struct {
	memory *memory

	mu    sync.Mutex
	index map[key]*block
	// free is in order, and has no neighbours that touch.
	free []extent
}

func newStore(m *memory) *store {
	return &store{memory: m, index: map[key]*block{}, free: []extent{{0, len(m.bytes)}}}
}

func (s *store) handle(server *rpc.Server) {
	for method, serve := range map[rpc.Method]func(*rpc.Call) error{opPut: s.put, opGet: s.get} {
		server.Handle(method, func(_ context.Context, call *rpc.Call) {
			if err := serve(call); err != nil {
				_ = call.Fail(err) // If it was the reply that failed, there is nobody to tell.
			}
		})
	}
}

func (s *store) put(call *rpc.Call) error {
	carried := len(call.Body) - keySize
	size := max(carried, call.Offered())
	if carried < 0 || size < smallestBlock || size > largestBlock {
		return errInvalid
	}
	b := s.allocate(size)
	if b == nil {
		return errFull
	}
	if carried == size {
		copy(s.memory.at(b.extent), call.Body[keySize:])
	} else if err := call.ReadOffer(0, s.memory.buffer(b.extent)); err != nil {
		s.release(b)
		return err
	}
	s.release(s.replace(keyAt(call.Body), b)...)
	return call.Reply(nil)
}

func (s *store) get(call *rpc.Call) error {
	found, err := s.hold(call.Body)
	if err != nil {
		return err
	}
	var lengths []byte
	var parts []qpactor.Buffer
	for _, b := range found {
		lengths, parts = binary.BigEndian.AppendUint32(lengths, uint32(b.length)), append(parts, s.memory.buffer(b.extent))
	}
	if call.Offered() == 0 {
		return call.ReplyParts(slices.Insert(parts, 0, qpactor.Bytes(lengths)), func() { s.release(found...) })
	}
	err = call.WriteOffer(0, parts...)
	if s.release(found...); err != nil {
		return err
	}
	return call.Reply(lengths)
}

// hold returns the blocks of all the keys, or of none.
func (s *store) hold(keys []byte) (found []*block, err error) {
	if len(keys) == 0 || len(keys)%keySize != 0 || len(keys) > mostKeys*keySize {
		return nil, errInvalid
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for k := range slices.Chunk(keys, keySize) {
		found = append(found, s.index[keyAt(k)])
	}
	if slices.Contains(found, nil) {
		return nil, errNotFound
	}
	for _, b := range found {
		b.holders++
	}
	return found, nil
}

// replace returns the block that had the key, if any.
func (s *store) replace(k key, b *block) (old []*block) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if was := s.index[k]; was != nil {
		old = append(old, was)
	}
	s.index[k] = b
	return old
}

// allocate takes the first space that fits, or returns nil.
func (s *store) allocate(size int) *block {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.free, func(e extent) bool { return e.length >= size })
	if i < 0 {
		return nil
	}
	space := s.free[i]
	if s.free[i] = (extent{space.offset + size, space.length - size}); space.length == size {
		s.free = slices.Delete(s.free, i, i+1)
	}
	return &block{extent{space.offset, size}, 1}
}

func (s *store) release(blocks ...*block) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, b := range blocks {
		if b.holders--; b.holders > 0 {
			continue
		}
		i, _ := slices.BinarySearchFunc(s.free, b.offset, func(e extent, offset int) int { return e.offset - offset })
		s.free = slices.Insert(s.free, i, b.extent)
		s.joinToNext(i)
		s.joinToNext(i - 1)
	}
}

func (s *store) joinToNext(i int) {
	if i >= 0 && i+1 < len(s.free) && s.free[i].offset+s.free[i].length == s.free[i+1].offset {
		s.free[i].length += s.free[i+1].length
		s.free = slices.Delete(s.free, i+1, i+2)
	}
}
