package main

import (
	"bytes"
	"fmt"
	"log"
	"sync"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// entryCost returns how much of a capacity an entry uses. The fixed overhead keeps even the number
// of empty entries within bounds.
func entryCost(key string, data []byte) int64 {
	const overhead = 128
	return int64(overhead + len(key) + len(data))
}

// value holds the bytes of one key. They never change, so a READ cannot see half of an update.
type value struct {
	// A small value is kept in small, and a large one in a region that clients can READ.
	small  []byte
	region *qpactor.Region
	cost   int64
	// refs counts the store's reference and those of readers. The last release frees the value.
	refs atomic.Int32
}

// store holds the server's values. The callbacks of many connections use it at the same time.
type store struct {
	capacity int64
	// These two counts include old values that clients are still reading.
	used    atomic.Int64
	regions atomic.Int64

	mu         sync.Mutex
	values     map[string]*value
	lastNotice notice
	// publish is called with mu held, so that notices leave in the order of their numbers.
	publish func(notice)
}

// newStore returns an empty store that publishes no notices.
func newStore(serverID uint64, capacity int64) *store {
	return &store{
		capacity:   capacity,
		values:     map[string]*value{},
		lastNotice: notice{serverID: serverID},
		publish:    func(notice) {},
	}
}

// get returns the key's value, or nil, and the number of the store's last change. The caller must
// release the value.
func (s *store) get(key string) (v *value, change uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	v = s.values[key]
	if v != nil {
		v.refs.Add(1)
	}
	return v, s.lastNotice.change
}

// set stores a copy of data. It takes the region for a large value from memory.
func (s *store) set(memory qpactor.Memory, key string, data []byte) error {
	v := &value{cost: entryCost(key, data)}
	v.refs.Store(1)
	used := s.used.Add(v.cost)
	if used > s.capacity {
		s.release(v)
		return fmt.Errorf("no room for %d more bytes; delete keys, or raise -capacity from %d", v.cost, s.capacity)
	}
	if len(data) <= maxSmallValueSize {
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

// remove deletes key, and publishes the change.
func (s *store) remove(key string) (existed bool) { return s.replace(key, nil) }

// replace gives key the value v, or deletes the key if v is nil, and publishes the change.
func (s *store) replace(key string, v *value) (existed bool) {
	s.mu.Lock()
	old := s.values[key]
	if v == nil {
		delete(s.values, key)
	} else {
		s.values[key] = v
	}
	s.lastNotice.change++
	s.lastNotice.key = key
	s.publish(s.lastNotice)
	s.mu.Unlock()

	s.release(old)
	return old != nil
}

// release drops one reference to v, which may be nil, and frees v if that was the last.
func (s *store) release(v *value) {
	if v == nil {
		return
	}
	left := v.refs.Add(-1)
	if left > 0 {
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

// repeatNotice publishes the last notice again, so that a client that missed it finds out.
func (s *store) repeatNotice() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.publish(s.lastNotice)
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
	return fmt.Sprintf("keys=%d bytes=%d regions=%d changes=%d",
		len(s.values), s.used.Load(), s.regions.Load(), s.lastNotice.change)
}
