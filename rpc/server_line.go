package rpc

import (
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
)

// line keeps a connection's requests in order behind a handler from HandleInline, when that handler
// does not run within OnMessage.
//
// The results of slices, and with rails the receipts, are callbacks of the connection too. A
// handler within OnMessage would hold them up, and so would wait for ever for a transfer, or for a
// lock that is held across one. So a connection that may carry transfers runs such handlers as
// jobs.
type line struct {
	mu sync.Mutex
	// waiting holds the running handler's call in front, and those that arrived since.
	waiting fifo.Queue[*Call]
}

// add takes a call if its handler is inline, or if it must wait for one that is. It reports whether
// it did.
func (l *line) add(call *Call) bool {
	l.mu.Lock()
	isFirst := l.waiting.Len() == 0
	if isFirst && !call.route.inline {
		l.mu.Unlock()
		return false
	}
	l.waiting.Push(call)
	l.mu.Unlock()
	if isFirst {
		call.spawner().Go(l)
	}
	return true
}

// Run serves the line until it is empty.
func (l *line) Run() {
	l.mu.Lock()
	call := *l.waiting.At(0)
	l.mu.Unlock()
	defer func() {
		// A handler has called runtime.Goexit, so another goroutine must go on.
		if call != nil && l.next() != nil {
			go l.Run()
		}
	}()
	for ; call != nil; call = l.next() {
		call.start()
	}
}

// next drops the call in front, and returns the one behind it, or nil.
func (l *line) next() *Call {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting.Drop()
	if l.waiting.Len() == 0 {
		return nil
	}
	return *l.waiting.At(0)
}
