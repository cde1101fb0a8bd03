package main

import (
	"log"
	"sync"
	"sync/atomic"
)

// syncer makes a namespace's writes durable. A sync blocks, so it runs on a goroutine of its own
// and not on a loop. All the requests that come during one sync share the next sync.
type syncer struct {
	// sync is nil for a namespace in memory, which has nothing to sync.
	sync func() error

	running sync.WaitGroup
	// requested counts the requests, and so gives each of them a number.
	requested atomic.Uint64
	// failed says whether failure is set. A callback can read it without waiting for mu.
	failed atomic.Bool

	// mu is held for the whole of a sync.
	mu sync.Mutex
	// covered is the number of the last request that was made before the latest sync began.
	covered uint64
	// failure is never cleared. Linux reports lost writes only once, so the next sync would succeed
	// although those writes are not on the disk.
	failure error
}

// request calls done once a sync that began after this call is over. It may call done on any
// goroutine, including the caller's.
func (s *syncer) request(done func(error)) {
	if s.sync == nil {
		done(nil)
		return
	}
	number := s.requested.Add(1)
	s.running.Go(func() { done(s.syncUpTo(number)) })
}

// syncUpTo syncs, unless a sync has already begun since the request with that number was made.
func (s *syncer) syncUpTo(number uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure != nil || s.covered >= number {
		return s.failure
	}
	s.covered = s.requested.Load()
	s.failure = s.sync()
	if s.failure != nil {
		s.failed.Store(true)
		log.Printf("writes may have been lost, and every flush fails from now on: %v", s.failure)
	}
	return s.failure
}

// close syncs once more, and waits until all the requests have been answered.
func (s *syncer) close() error {
	var err error
	s.request(func(result error) { err = result })
	s.running.Wait()
	return err
}
