package main

import (
	"bytes"
	"fmt"
	"log"
	"sync"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// entryCost is charged beside an entry's bytes, so that empty ones are bounded too.
const entryCost = 128

// value never changes, so a READ cannot see half of an update. The store holds
// one reference and each reader another, and the last to let go frees it.
type value struct {
	small  []byte
	region *qpactor.Region
	cost   int64
	refs   atomic.Int32
}

// store is shared by all connections, whose callbacks run at once.
type store struct {
	capacity      int64
	used, regions atomic.Int64 // These include old values that are still being read.

	mu      sync.Mutex
	values  map[string]*value
	last    notice
	publish func(notice) // Called under mu, so that notices leave in order.
}

// get returns a value to release, or nil, and the number of the last change.
func (s *store) get(key string) (*value, uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v := s.values[key]
	if v != nil {
		v.refs.Add(1)
	}
	return v, s.last.change
}

func (s *store) set(memory qpactor.Memory, key string, data []byte) error {
	v := &value{cost: int64(entryCost + len(key) + len(data))}
	v.refs.Store(1)
	if s.used.Add(v.cost) > s.capacity {
		s.release(v)
		return fmt.Errorf("no room for %d more bytes; delete keys, or raise -capacity from %d", v.cost, s.capacity)
	}
	if len(data) <= maxSmall {
		v.small = bytes.Clone(data)
	} else {
		region, err := memory.Expose(len(data), qpactor.AllowRead)
		if err != nil {
			s.release(v)
			return err
		}
		copy(region.Bytes(), data)
		v.region = region
		s.regions.Add(1)
	}
	s.replace(key, v)
	return nil
}

// replace gives key a new value, or none, and reports whether it had one.
func (s *store) replace(key string, v *value) bool {
	s.mu.Lock()
	old := s.values[key]
	if v == nil {
		delete(s.values, key)
	} else {
		s.values[key] = v
	}
	s.last.change++
	s.last.key = key
	s.publish(s.last)
	s.mu.Unlock()
	s.release(old)
	return old != nil
}

func (s *store) release(v *value) {
	if v == nil || v.refs.Add(-1) > 0 {
		return
	}
	if v.region != nil {
		if err := v.region.Close(); err != nil {
			log.Print(err)
			return
		}
		s.regions.Add(-1)
	}
	s.used.Add(-v.cost)
}

// repeat publishes the last notice again, so that a client which missed it finds out.
func (s *store) repeat() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.publish(s.last)
}

func (s *store) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, v := range s.values {
		s.release(v)
	}
	clear(s.values)
}

func (s *store) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return fmt.Sprintf("keys=%d bytes=%d regions=%d changes=%d", len(s.values), s.used.Load(), s.regions.Load(), s.last.change)
}
