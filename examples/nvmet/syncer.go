package main

import (
	"log"
	"sync"
	"sync/atomic"
)

// syncer makes a namespace's writes durable, away from the loops. Requests that come during one sync share the next.
type syncer struct {
	// sync is nil for memory.
	sync func() error

	running   sync.WaitGroup
	requested atomic.Uint64
	failed    atomic.Bool

	// mu is held across a sync.
	mu sync.Mutex
	// covered is how many requests had been made when the latest sync began.
	covered uint64
	// failure is for good: Linux reports lost writes once, and the next sync would succeed without them.
	failure error
}

// request calls done, on any goroutine, once a sync that began after this call is over.
func (s *syncer) request(done func(error)) {
	if s.sync == nil {
		done(nil)
		return
	}
	number := s.requested.Add(1)
	s.running.Go(func() { done(s.cover(number)) })
}

func (s *syncer) cover(request uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure == nil && s.covered < request {
		s.covered = s.requested.Load()
		if s.failure = s.sync(); s.failure != nil {
			s.failed.Store(true)
			log.Printf("writes may have been lost, and every flush fails from now on: %v", s.failure)
		}
	}
	return s.failure
}

// close syncs once more, and waits for all requests.
func (s *syncer) close() (err error) {
	s.request(func(result error) { err = result })
	s.running.Wait()
	return err
}
